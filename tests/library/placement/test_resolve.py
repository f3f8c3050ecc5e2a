import os
import re
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import devsafe
from devsafe import DeviceResolutionError, explain_device
from tests.processes import run

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ASCEND, ZE, ONEAPI = "ASCEND_RT_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"
RANK, SLURM, OMPI = "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"
PER_TASK, BIND = "SLURM_TRES_PER_TASK", "SLURMD_TRES_BIND"
NOSET = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
LAUNCHERS = [
    RANK,
    OMPI,
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MVP_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
    SLURM,
]


def job(rank, size, **others):
    return {"RANK": str(rank), "WORLD_SIZE": str(size), **others}


# name: backend, environment, Ray's ids, answer. The machine has six devices.
# The answer is an index, "cpu", or a list of what the error must name.
CASES = {
    "alone": ("cuda", {}, None, 0),
    "global ranks are not local": ("cuda", {"RANK": "9", "SLURM_PROCID": "9"}, None, 0),
    "deepspeed --include": ("cuda", {CUDA: "1,4,5", RANK: "2", "LOCAL_SIZE": "3"}, None, 2),
    "torchrun --virtual-local-rank": ("cuda", {CUDA: "4", RANK: "0", SLURM: "2"}, None, 0),
    "rank past the machine": ("cuda", {RANK: "6"}, None, ["LOCAL_RANK=6", "6 cuda device(s)"]),
    "rank past the mask": ("cuda", {CUDA: "4,5", OMPI: "4"}, None, [f"{OMPI}=4", f"{CUDA}='4,5'"]),
    "placeholder ranks": ("cuda", {RANK: "-1", OMPI: "", SLURM: "4"}, None, 4),
    "rank from a CRLF file": ("cuda", {RANK: "5\r"}, None, 5),
    "negative rank": ("cuda", {RANK: "-2"}, None, ["LOCAL_RANK='-2'"]),
    "unexpanded rank": ("cuda", {RANK: "$SLURM_LOCALID", CUDA: "1"}, None, ["LOCAL_RANK='$SLURM_LOCALID'"]),
    "fractional rank": ("cuda", {RANK: "1.0"}, None, ["LOCAL_RANK='1.0'"]),
    "sbatch shell": ("cuda", {SLURM: "0", "SLURM_NTASKS": "6", "SLURM_STEP_ID": "-5"}, None, 0),
    "srun with CPUs per task": ("cuda", {SLURM: "4", PER_TASK: "cpu=8"}, None, 4),
    "srun --gpus-per-task": ("cuda", {SLURM: "2", CUDA: "4,5", PER_TASK: "cpu=8,gres/gpu:h100=2"}, None, 0),
    "srun --gpu-bind=mask_gpu": ("cuda", {SLURM: "1", CUDA: "2,3", BIND: "gres/gpu:mask_gpu:3,c"}, None, 0),
    "older srun --gpu-bind": ("cuda", {SLURM: "1", CUDA: "2,3", "SLURM_GPU_BIND": "per_task:2"}, None, 0),
    "srun --gpu-bind=none": ("cuda", {SLURM: "3", PER_TASK: "gres/gpu=1", BIND: "gres/gpu:none"}, None, 3),
    "srun --gpu-bind=closest": ("cuda", {SLURM: "1", CUDA: "0,1", BIND: "gres/gpu:closest"}, None, 1),
    "srun binds only a NIC": ("cuda", {SLURM: "3", BIND: "gres/nic:per_task:1"}, None, 3),
    "mpirun inside a bound task": ("cuda", {SLURM: "0", OMPI: "5", BIND: "gres/gpu:per_task:6"}, None, 5),
    "pytorch/ignite#3259, one card": ("cuda", {SLURM: "3", CUDA: "3"}, None, 0),
    "pytorch/ignite#3259, four cards": ("cuda", {SLURM: "3", CUDA: "0,1,2,3"}, None, 3),
    "pytorch/ignite#3259, two cards": ("cuda", {SLURM: "3", CUDA: "2,3"}, None, [f"{SLURM}=3", CUDA]),
    "vllm#41848, indices": ("cuda", {CUDA: "5,2", RANK: "1"}, None, 1),
    "vllm#41848, UUIDs": ("cuda", {CUDA: "GPU-3f,GPU-c0", RANK: "1"}, None, 1),
    "vllm#41848, MIG": ("cuda", {CUDA: "MIG-3f0a", RANK: "4"}, None, 0),
    "vllm#41848, empty": ("cuda", {CUDA: "", RANK: "1"}, None, "cpu"),
    "vllm#41848, unset": ("cuda", {RANK: "5"}, None, 5),
    "slurm's word for no GPU": ("cuda", {CUDA: "NoDevFiles"}, None, "cpu"),
    "docker's word for all": ("cuda", {CUDA: "all"}, None, [f"{CUDA}='all'"]),
    "a lone minus": ("cuda", {CUDA: "-"}, None, [CUDA]),
    "a card that is not there": ("cuda", {CUDA: "6"}, None, [CUDA, "'6'"]),
    "cut at a card that is not there": ("cuda", {CUDA: "0,1,9,2", RANK: "2"}, None, ["2 cuda device(s)"]),
    "cut at a gap": ("cuda", {CUDA: "0,1,,2", RANK: "2"}, None, ["2 cuda device(s)"]),
    "cut where the form changes": ("cuda", {CUDA: "GPU-3f,GPU-c0,2", RANK: "2"}, None, ["2 cuda device(s)"]),
    "a UUID twice": ("cuda", {CUDA: "GPU-3f,GPU-3f"}, None, [CUDA, "repeated"]),
    "other vendors' masks": ("cuda", {HIP: "", ROCR: "0", ASCEND: "", ZE: "0", RANK: "3"}, None, 3),
    "ray narrows the mask": ("cuda", {CUDA: "4"}, ["4"], 0),
    "ray with NOSET": ("cuda", {NOSET: "1"}, ["4"], 4),
    "ray with NOSET under a mask": ("cuda", {NOSET: "1", CUDA: "5,3,1"}, ["1"], 2),
    "ray under a mask with spaces": ("cuda", {NOSET: "1", CUDA: "5, 3"}, [" 3"], 1),
    "ray under a MIG mask": ("cuda", {NOSET: "1", CUDA: "MIG-3f,MIG-c0"}, ["MIG-c0"], 1),
    "ray.get_gpu_ids() gives ints": ("cuda", {NOSET: "1"}, [5, 3], 3),
    "ray gave nothing": ("cuda", {RANK: "2"}, [], "cpu"),
    "ray's card is hidden": ("cuda", {CUDA: "0,1"}, ["1", "4"], ["Ray assigned 4", "not among", CUDA]),
    "ray's card under an empty mask": ("cuda", {CUDA: ""}, ["0"], ["Ray", CUDA]),
    "ray was told of too many": ("cuda", {NOSET: "1"}, ["7"], ["Ray", "6 cuda device(s)"]),
    "rocr cuts at a repeat": ("rocm", {ROCR: "3,4,3,5", RANK: "2"}, None, [ROCR, "2 rocm device(s)"]),
    "hip skips a repeat": ("rocm", {HIP: "3,4,3,5", RANK: "2"}, None, 2),
    "hip cuts at a space": ("rocm", {HIP: "0,1, 2", RANK: "2"}, None, [HIP, "2 rocm device(s)"]),
    "hip cuts at a leading zero": ("rocm", {HIP: "01"}, None, [HIP]),
    "hip beats the cuda alias": ("rocm", {HIP: "1,2", CUDA: "", RANK: "1"}, None, 1),
    "the cuda alias follows hip's rules": ("rocm", {CUDA: "1,1,2", RANK: "1"}, None, 1),
    "hip counts within rocr": ("rocm", {ROCR: "3,4,5", HIP: "2,0"}, ["0"], 1),
    "slurm writes one list twice": ("rocm", {ROCR: "2,3", CUDA: "2,3"}, None, [ROCR, CUDA]),
    "rocm UUIDs": ("rocm", {ROCR: "GPU-3f,GPU-c0", RANK: "1"}, None, 1),
    "empty rocr": ("rocm", {ROCR: "", HIP: "0"}, None, "cpu"),
    "ascend with NOSET under a mask": ("npu", {ASCEND: "2,4,5"}, ["4"], 1),
    "ascend out of order": ("npu", {ASCEND: "4,2"}, None, [ASCEND, "ascending"]),
    "ray wrote an ascend mask out of order": ("npu", {ASCEND: "4,2"}, ["4", "2"], [ASCEND, "ascending"]),
    "ascend repeat": ("npu", {ASCEND: "2,2"}, None, [ASCEND]),
    "ascend cuts at a space": ("npu", {ASCEND: "0,1, 2", RANK: "2"}, None, ["2 npu device(s)"]),
    "ascend empty": ("npu", {ASCEND: ""}, None, "cpu"),
    "intel keeps the driver's order": ("xpu", {ZE: "5,0,2"}, ["2"], 1),
    "intel skips and merges": ("xpu", {ZE: "1,9,1,4", RANK: "1"}, None, 1),
    "intel empty is unset": ("xpu", {ZE: "", RANK: "5"}, None, 5),
    "intel tiles": ("xpu", {ZE: "1.0,0.1,0.0"}, ["1.0"], 2),
    "intel selector": ("xpu", {ONEAPI: "level_zero:3"}, ["3"], 0),
    "intel selector for all": ("xpu", {ONEAPI: "level_zero:gpu", RANK: "3"}, None, 3),
    "gaudi module ids": ("hpu", {"HABANA_VISIBLE_MODULES": "6,7", RANK: "1"}, None, 1),
    "cambricon under ray": ("mlu", {"CN_VISIBLE_DEVICES": "3"}, ["3"], 0),
    "a range": ("cuda", {CUDA: "0-3", RANK: "3"}, None, [f"{CUDA}='0-3'", "0,1,2,3"]),
    "cut to one at a card that is not there": ("cuda", {CUDA: "0,7", SLURM: "1"}, None, [CUDA]),
    "UUIDs with a space": ("cuda", {CUDA: "GPU-3f, GPU-c0", RANK: "1"}, None, [CUDA]),
    "a mask of one's own with a comma": ("cuda", {CUDA: "3,\r", RANK: "3"}, None, 0),
    "rocr binds under a mask for the job": ("rocm", {ROCR: "3", HIP: "0,1,2,3", RANK: "3"}, None, 0),
    "a tile of one's own": ("xpu", {ZE: "1.1", RANK: "3"}, None, 0),
    "a selector of one's own": ("xpu", {ONEAPI: "level_zero:3", RANK: "3"}, None, 0),
    "no launcher, one node": ("cuda", job(3, 4, MASTER_ADDR="127.0.0.1"), None, 3),
    "no launcher, too many": (
        "cuda",
        job(6, 8, MASTER_ADDR="localhost"),
        None,
        ["rank 6 of 8", "6 cuda", RANK],
    ),
    "no launcher, rank 0": ("cuda", job(0, 4), None, 0),
    "no launcher, alone": ("cuda", job(0, 1), None, 0),
    "no launcher, four per node": ("cuda", job(6, 8, LOCAL_WORLD_SIZE="4"), None, 2),
    "no launcher, one per node": ("cuda", job(3, 4, NNODES="4"), None, 0),
    "no launcher, a mask of one's own": ("cuda", job(3, 4) | {CUDA: "3"}, None, 0),
    "no launcher, a range": ("cuda", job(3, 4) | {CUDA: "0-3"}, None, [CUDA, "Rank 3"]),
    "the local rank that is advised": ("cuda", job(5, 8, LOCAL_RANK="1"), None, 1),
    "cpu backend": ("cpu", {RANK: "3", CUDA: "0,1"}, None, "cpu"),
}


def ask(env, backend="cuda", count=6, ray_ids=None):
    return explain_device(env=env, backend=backend, physical_count=count, ray_ids=ray_ids)


@pytest.mark.parametrize(("backend", "env", "ray_ids", "answer"), CASES.values(), ids=CASES)
def test_rank_cases(backend, env, ray_ids, answer):
    if isinstance(answer, list):
        with pytest.raises(DeviceResolutionError) as caught:
            ask(env, backend, ray_ids=ray_ids)
        assert [part for part in answer if part not in str(caught.value)] == []
    else:
        device = ask(env, backend, ray_ids=ray_ids).device
        assert (device.type if device.index is None else device.index) == answer


@pytest.mark.parametrize("position", range(len(LAUNCHERS)), ids=LAUNCHERS)
def test_a_launcher_beats_those_around_it(position):
    choice = ask(dict.fromkeys(LAUNCHERS[position:], "1") | {LAUNCHERS[position]: "4"})
    assert choice.device.index == 4 and f" {LAUNCHERS[position]}=4" in choice.reason


@given(st.integers(2, 8), st.integers(2, 16))
def test_ranks_with_no_local_rank_get_a_gpu_each_or_advice_that_works(count, size):
    for rank in range(size):
        env = job(rank, size, MASTER_ADDR="first-node")
        if rank < count:
            assert ask(env, count=count).device.index == rank
            continue
        with pytest.raises(DeviceResolutionError, match=f"set {RANK}"):
            ask(env, count=count)
        assert ask(env | {RANK: str(rank % count)}, count=count).device.index == rank % count


def slurm_cards(binding, masks, **env):
    """The physical card of each task, given the cards that Slurm shows to each."""
    cards = []
    for task, mask in enumerate(masks):
        variables = {SLURM: str(task), BIND: f"gres/gpu:{binding}", CUDA: ",".join(map(str, mask)), **env}
        cards.append(mask[ask(variables, count=8).device.index])
    return cards


LOW, HIGH = [0, 1, 2, 3], [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("binding", "masks", "cards"),
    [
        ("mask:0x0f*4,0xf0*4", [LOW] * 4 + [HIGH] * 4, [0, 1, 2, 3, 4, 5, 6, 7]),
        ("verbose,mask_gpu:0xF0*4,0x0F*4", [HIGH] * 4 + [LOW] * 4, [4, 5, 6, 7, 0, 1, 2, 3]),
        ("mask_gpu:f,f0", [LOW, HIGH] * 4, [0, 4, 1, 5, 2, 6, 3, 7]),
        ("mask:0x3,0x6,0xc", [[0, 1], [1, 2], [2, 3]], [0, 1, 2]),
        ("mask:0x3*2,0x6", [[0, 1], [0, 1], [1, 2]], [0, 1, 2]),
    ],
)
def test_slurm_tasks_that_share_a_mask_get_a_card_each(binding, masks, cards):
    assert slurm_cards(binding, masks) == cards


def test_more_slurm_tasks_than_their_mask_has_cards():
    with pytest.raises(DeviceResolutionError, match=r"beyond .* SLURM_LOCALID=2"):
        slurm_cards("mask:0x3*3", [[0, 1]] * 3)


@pytest.mark.parametrize("sockets", [[0] * 4 + [1] * 4, [0, 1] * 4], ids=["in blocks", "in turn"])
def test_slurm_tasks_that_see_their_sockets_cards_get_one_each(sockets):
    cores = [16 * socket + sockets[:task].count(socket) for task, socket in enumerate(sockets)]
    masks = [[LOW, HIGH][socket] for socket in sockets]
    with warnings.catch_warnings(action="error"):
        cards = slurm_cards("closest", masks, SLURM_CPU_BIND_LIST=",".join(hex(1 << core) for core in cores))
    assert sorted(cards) == LOW + HIGH


def test_slurm_tasks_that_are_all_closest_to_every_card_get_one_each():
    cores = ",".join(hex(1 << core) for core in (0, 16, 1, 17))
    assert sorted(slurm_cards("closest", [LOW] * 4, SLURM_CPU_BIND_LIST=cores)) == LOW


def test_without_slurms_list_of_cores_a_task_is_never_wrapped_round():
    assert slurm_cards("closest", [LOW] * 4) == LOW
    with pytest.raises(DeviceResolutionError, match=r"beyond .* SLURM_LOCALID=4"):
        slurm_cards("closest", [LOW] * 4 + [HIGH] * 4)


def test_two_ray_groups_on_one_node_get_different_cards():
    """OpenRLHF/OpenRLHF#524: both groups count their local ranks from 0."""
    choices = [ask({NOSET: "1", RANK: str(card % 4)}, count=8, ray_ids=[str(card)]) for card in range(8)]
    assert [choice.device.index for choice in choices] == list(range(8))


@pytest.mark.parametrize(
    ("backend", "device"), [("cuda", "cuda:0"), ("rocm", "cuda:0"), ("xpu", "xpu:0"), ("mps", "mps:0")]
)
def test_the_device_is_indexed_and_has_torchs_name(backend, device):
    assert ask({RANK: "1"}, backend, count=1).device == torch.device(device)


def test_a_mask_without_hardware_is_a_cpu_job():
    assert ask({CUDA: "0,1", RANK: "1"}, count=0).device == torch.device("cpu")


def test_the_reason_holds_what_decided():
    reason = ask({CUDA: "5,3,1", RANK: "1"}).reason
    assert [fact for fact in ("cuda:1", f"{RANK}=1", "3 cuda", f"{CUDA}='5,3,1'") if fact not in reason] == []


@pytest.mark.parametrize(
    ("question", "named"),
    [
        ({"backend": "gpu", "physical_count": 1}, "backend='gpu'"),
        ({"backend": "musa"}, "physical_count"),
        ({"backend": "cuda", "physical_count": -1}, "physical_count=-1"),
        ({"backend": "cuda", "physical_count": 2.0}, "physical_count=2.0"),
        ({"backend": "cuda", "physical_count": 16, "ray_ids": "12"}, "ray_ids='12'"),
    ],
)
def test_a_bad_question(question, named):
    with pytest.raises(DeviceResolutionError, match=named):
        explain_device(**question)


entries = st.sampled_from([*"01235", "9", "", "-1", " 2", "+1", "04", "3x", "1.1", "GPU-a", "MIG-b", "all"])
lists = st.lists(entries, max_size=5).map(",".join)
values = lists | st.text(max_size=6)


@given(
    st.sampled_from(["cuda", "rocm", "npu", "xpu", "hpu", "mps"]),
    st.dictionaries(st.sampled_from([CUDA, HIP, ROCR, ASCEND, ZE, ONEAPI, RANK, SLURM, BIND]), values),
    st.none() | st.lists(values, max_size=2),
    st.integers(0, 6),
)
def test_any_environment_gets_one_sentence_or_the_resolution_error(backend, env, ray_ids, count):
    try:
        choice = ask(env, backend, count, ray_ids)
    except DeviceResolutionError as error:
        assert any(name in str(error) for name in [*env, "Ray"])
    else:
        assert re.fullmatch(r"Chose (cpu|[a-z]+:\d) because .+\.", choice.reason)
        assert count > 0 or choice.device.type == "cpu"


@given(st.permutations(range(8)), st.integers(2, 8), st.sampled_from(LAUNCHERS))
def test_ranks_never_share_a_card(order, size, launcher):
    env = {CUDA: ",".join(map(str, order[:size]))}
    assert [ask(env | {launcher: str(rank)}, count=8).device.index for rank in range(size)] == [*range(size)]
    with pytest.raises(DeviceResolutionError, match=launcher):
        ask(env | {launcher: str(size)}, count=8)


MASKS = [("cuda", CUDA), ("rocm", HIP), ("rocm", ROCR), ("rocm", CUDA), ("npu", ASCEND), ("xpu", ZE)]
MASKS += [("hpu", "HABANA_VISIBLE_MODULES"), ("mlu", "MLU_VISIBLE_DEVICES"), ("musa", "MUSA_VISIBLE_DEVICES")]
separators = st.sampled_from([",", ", ", " ", ";", "-", ":", "..", ",,", "\uff0c", "/", "\n", ",x", ",-1,"])


@pytest.mark.parametrize(("backend", "variable"), MASKS)
@given(st.lists(separators, min_size=1, max_size=3), st.sampled_from([*LAUNCHERS, "RANK"]))
def test_no_mistyped_list_puts_two_ranks_on_one_card(backend, variable, between, launcher):
    mask = "0" + "".join(f"{separator}{number}" for number, separator in enumerate(between, 1))
    indices = []
    for rank in range(len(between) + 1):
        env = {variable: mask, launcher: str(rank), "WORLD_SIZE": "4", "MASTER_ADDR": "localhost"}
        try:
            indices.append(ask(env, backend).device.index)
        except DeviceResolutionError as error:
            assert variable in str(error) and set(between) != {","}
    assert indices == list(range(len(indices)))


@given(st.permutations(range(8)), st.sets(st.integers(0, 7), min_size=1))
def test_a_ray_worker_gets_a_card_of_its_own_whatever_the_order_of_its_ids(order, slots):
    env, ids = {CUDA: ",".join(map(str, order))}, [order[slot] for slot in slots]
    assert ask(env, count=8, ray_ids=ids) == ask(env, count=8, ray_ids=ids[::-1])
    assert ask(env, count=8, ray_ids=ids).device.index == min(slots)


@pytest.mark.skipif(torch.version.hip is not None, reason="ROCm builds parse other variables")
@given(lists.filter(bool))
def test_cuda_masks_are_read_as_torch_reads_them(mask):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CUDA, mask)
        expected = torch.cuda._parse_visible_devices()
    for index, entry in enumerate(expected):
        assert ask({CUDA: mask}, count=16, ray_ids=[entry]).device.index == index
    for entry in {*range(10)} - {*expected}:
        with pytest.raises(DeviceResolutionError):
            ask({CUDA: mask}, count=16, ray_ids=[entry])


def test_resolving_imports_no_ray_and_changes_no_variable():
    program = (
        "import os, sys, torch, devsafe; before = dict(os.environ); devsafe.resolve_device();"
        "assert 'ray' not in sys.modules and os.environ == before"
    )
    run("-c", program, env={RANK: "0", NOSET: "1"})


def test_a_question_about_another_worker_ignores_this_one(monkeypatch):
    monkeypatch.setenv(RANK, "3")
    assert ask({}).device.index == 0
    assert ask(None).device.index == ask(os.environ).device.index == 3


def test_the_host_has_no_card_identity():
    assert devsafe.device_id("cpu") is None and devsafe.device_id(torch.device("meta")) is None
