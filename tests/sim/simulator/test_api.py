"""The whole of torch's device interface either works or says that it cannot be simulated."""

import json

import pytest

from tests.processes import run, run_script

MUST_WORK = {
    "cuda": [
        "torch.cuda.memory_summary",
        "torch.cuda.graph",
        "torch.cuda.Stream.priority",
        "torch.cuda.nccl.all_reduce",
        "torch.cuda.comm.scatter",
        "torch.cuda.profiler.profile",
        "torch.cuda.utilization",
        "properties.memory_clock_rate",
    ],
    "mps": ["torch.mps.Event.elapsed_time", "torch.mps.set_per_process_memory_fraction"],
    "npu": ["torch.npu.Stream.wait_event", "torch.npu.random.get_rng_state_all"],
}


@pytest.mark.parametrize("backend", MUST_WORK)
def test_every_public_name_and_every_operator_for_cuda_only(tmp_path, backend):
    outcomes = json.loads(run("-m", "tests.sim.simulator.walk", backend, cwd=tmp_path).stdout)
    assert {
        name: text for name, text in outcomes.items() if text not in ("works", "supplied", "refused")
    } == {}
    assert {outcomes[name] for name in [*MUST_WORK[backend], "torch.accelerator.memory_stats"]} == {"works"}
    if backend == "cuda":
        assert outcomes["aten::addmm.dtype_out CUDA"] == "supplied"
        assert outcomes["aten::cudnn_convolution CUDA"] == outcomes["torch.cuda.GreenContext"] == "refused"


def test_names_imported_before_the_simulator_came_work(tmp_path):
    program = """
        from torch.cuda import current_stream, device_count, manual_seed_all, synchronize
        import torch, torch.distributed.fsdp, devsafe.sim

        manual_seed_all(7)
        devsafe.sim.install(devices=3)
        assert device_count() == 3 and not torch.cuda.is_initialized()
        torch.Stream("cuda")  # starts the runtime from native code
        expected = torch.rand(4, generator=torch.Generator().manual_seed(7))
        drawn = torch.rand(4, device="cuda:2").to("cpu", non_blocking=True)
        synchronize(2)
        assert torch.equal(drawn, expected)
        assert isinstance(current_stream(), torch.cuda.Stream)
        assert torch._dynamo.device_interface.CudaInterface.Event().query()
    """
    run_script(tmp_path, program)


def test_the_calls_that_make_a_context(tmp_path):
    program = """
        import torch

        def contexts():
            return [index for index in range(5) if torch._C._cuda_hasPrimaryContext(index)]

        torch.manual_seed(0), torch.cuda.get_device_properties(4), torch.cuda.memory_stats(4)
        assert contexts() == []
        torch.cuda.mem_get_info(1)
        with torch.cuda.device(2):
            pass
        torch.cuda.set_device(3)
        assert contexts() == [1, 2, 3]
    """
    run_script(tmp_path, program, sim="--devices 5")


def test_a_default_tensor_type_on_the_card(tmp_path):
    program = """
        import torch

        torch.set_default_tensor_type(torch.cuda.HalfTensor)
        assert torch.nn.Linear(2, 2).weight.type() == "torch.cuda.HalfTensor"
        torch.set_default_tensor_type(torch.FloatTensor)
        assert torch.ones(1).type() == "torch.FloatTensor"
    """
    run_script(tmp_path, program, sim="")


def test_mistakes_in_a_cuda_graph_show(tmp_path):
    """A failed capture leaves a real card's generator unusable, so this is not in tests/device."""
    program = """
        import pytest, torch

        x = torch.ones(2, device="cuda")
        for wait in (x.tolist, x.nonzero, torch.cuda.synchronize, lambda: torch.tensor([1.0], device="cuda")):
            with pytest.raises(RuntimeError, match="previous error during capture"):
                with torch.cuda.graph(torch.cuda.CUDAGraph()):
                    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
                        wait()
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CPU tensor is pinned"):
            x.copy_(torch.ones(2), non_blocking=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = x * 2
        assert y.isnan().all()  # nothing has been computed yet
        x = torch.zeros(2, device="cuda")  # the graph still reads the old one
        graph.replay()
        assert y.tolist() == [2, 2]
    """
    run_script(tmp_path, program, sim="")


COMPILED = """
    import torch
    from torch import nn
    from torch.nn.functional import scaled_dot_product_attention

    device = torch.accelerator.current_accelerator()
    layer, x = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8)).to(device), torch.randn(2, 2, 4, 8).to(device)

    def loss(x):
        y = layer(x)
        return scaled_dot_product_attention(y, y, y, is_causal=True).softmax(-1).square().sum()

    def results(function, x):
        value = function(x)
        return value, *torch.autograd.grad(value, list(layer.parameters()))

    for options in ({}, {"mode": "reduce-overhead", "dynamic": True}, {"backend": "aot_eager"}):
        torch.compiler.reset()
        torch.compiler.cudagraph_mark_step_begin()
        compiled = torch.compile(loss, fullgraph=True, **options)
        torch.testing.assert_close(results(compiled, x), results(loss, x))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 3
"""


# A fresh process imports Dynamo after the simulator is installed, and a fork before.
@pytest.mark.parametrize(("backend", "fresh"), [("cuda", True), ("npu", False), ("mps", False)])
def test_compile_traces_and_runs_eagerly_with_one_notice(tmp_path, backend, fresh):
    lines = run_script(tmp_path, COMPILED, sim=f"--backend {backend}", fresh=fresh).stderr.splitlines()
    assert len(lines) == 1 and "graphs run eagerly" in lines[0]


def test_compiled_checkpointing_replays_dropout(tmp_path):
    program = """
        import torch
        from torch.utils.checkpoint import checkpoint

        def step(x):
            return checkpoint(lambda x: torch.nn.functional.dropout(x) * x, x, use_reentrant=False)

        for backend in ("inductor", "cudagraphs"):
            x = torch.ones(100, device="cuda", requires_grad=True)
            output = torch.compile(step, backend=backend)(x)
            output.sum().backward()
            assert torch.equal(x.grad, 2 * output) and output.unique().tolist() == [0, 2], backend
    """
    run_script(tmp_path, program, sim="")


def test_a_generator_resumes_from_any_state_and_starts_as_the_cpus(tmp_path):
    program = """
        import torch

        card, host = (torch.Generator(device).manual_seed(3) for device in ("cuda", "cpu"))

        def draw(generator, count, kind=torch.rand):
            return kind(count, device=generator.device, generator=generator).cpu()

        # The engine makes 624 words at a time.
        for count in (1, 622, 1, 1, 624, 1247, 2**22 - 2497, 5, 700, 2**23 + 1, 3):
            resumed = torch.Generator("cuda").set_state(card.get_state())
            is_first_lap = card.get_offset() < 2**22 * 4 * 1000003
            drawn = draw(card, count)
            assert torch.equal(drawn, draw(resumed, count)) and card.get_offset() == resumed.get_offset()
            assert torch.equal(drawn, draw(host, count)) == is_first_lap
        draw(card, 3, torch.randn)  # leaves half of a pair
        resumed = card.clone_state()
        assert torch.equal(draw(card, 3, torch.randn), draw(resumed, 3, torch.randn))
    """
    run_script(tmp_path, program, sim="")


def test_attention_has_the_bits_of_the_cpu(tmp_path):
    program = """
        import itertools, torch

        def results(device, dtype, key_heads, option):
            torch.manual_seed(0)
            inputs = [torch.randn(2, 5, heads, 8).transpose(1, 2) for heads in (4, key_heads, key_heads)]
            inputs = [x.to(device, dtype).requires_grad_() for x in inputs]
            mask = (torch.rand(5, 5) < 0.5).to(device) if option == "mask" else None
            output = torch.nn.functional.scaled_dot_product_attention(
                *inputs, mask, is_causal=option == "causal", enable_gqa=True
            )
            return [x.cpu() for x in (output, *torch.autograd.grad(output.square().sum(), inputs))]

        for case in itertools.product((torch.float32, torch.bfloat16), (4, 2), ("plain", "mask", "causal")):
            assert all(map(torch.equal, results("cuda", *case), results("cpu", *case))), case
    """
    run_script(tmp_path, program, sim="")


def test_dynamo_traces_device_calls_and_never_the_simulator(tmp_path):
    program = """
        import torch

        side, graphs = torch.cuda.Stream(), []

        @torch.compiler.disable(recursive=False)
        def uncompiled(x):
            x.record_stream(side)
            return torch.mm(x.half(), x.half(), torch.float32).softmax(0).cpu().cuda()

        def step(x):
            with torch.cuda.device(1):
                y = torch.ones(2, device="cuda")
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                x = x + torch.cuda.get_device_properties(0).major
            torch.cuda.current_stream().wait_stream(side)
            torch.cuda.synchronize()
            return uncompiled(x), y

        def backend(graph, inputs):
            graphs.append(" ".join(node.stack_trace or "" for node in graph.graph.nodes))
            return graph.forward

        x, y = torch.compile(step, backend=backend)(torch.ones(2, 2, device="cuda"))
        assert x.tolist() == [[0.5, 0.5]] * 2 and y.device == torch.device("cuda:1")
        assert graphs and not any("devsafe/sim" in graph for graph in graphs)
    """
    assert run_script(tmp_path, program, sim="").stderr == ""


@pytest.mark.parametrize(("backend", "activity"), [("cuda", "CUDA"), ("npu", "PrivateUse1")])
def test_the_profiler_quietly_times_device_operators(tmp_path, backend, activity):
    program = f"""
        import json, torch
        from torch.profiler import ProfilerActivity, profile, schedule

        x = torch.ones(64, 64, device="{backend}")
        activities = [ProfilerActivity.CPU, ProfilerActivity.{activity}]
        with profile(activities=activities, profile_memory=True, acc_events=True) as profiler:
            x @ x
        products = [event for event in profiler.key_averages() if event.key == "aten::mm"]
        assert products[0].count == 1 and products[0].device_time_total > 0
        assert products[0].device_memory_usage == x.nbytes
        profiler.export_chrome_trace("trace.json")
        assert "aten::mm" in [event["name"] for event in json.load(open("trace.json"))["traceEvents"]]
        with profile(activities=activities[1:], acc_events=True) as profiler:
            x @ x
        assert any(event.device_time_total > 0 for event in profiler.key_averages())
        with torch.autograd.profiler.emit_nvtx("{backend}" == "cuda"):
            x @ x
    """
    lines = run_script(tmp_path, program, sim=f"--backend {backend}", cwd=tmp_path).stderr.splitlines()
    assert all(line.startswith("USDT:") for line in lines)  # torch prints these on a CPU too


def test_autocast_on_npu_picks_the_dtypes_that_it_does_on_cuda(tmp_path):
    program = """
        import torch
        from torch.nn import functional

        device = torch.accelerator.current_accelerator()
        x = torch.ones(2, 2, device=device, requires_grad=True)
        with torch.autocast(device.type, torch.bfloat16):
            y = functional.linear(x, x)
            results = [y, y.exp(), y.softmax(0), y.sum(dtype=torch.float16), torch.addcmul(x, y, y), y + 1]
            results += [torch.einsum("ij,jk", x, y), x.double() @ x.double(), x.cpu() @ x.cpu()]
        y.sum().backward()
        print([result.dtype for result in results], x.grad.tolist())
    """
    on_cuda, on_npu = (run_script(tmp_path, program, sim=f"--backend {name}") for name in ("cuda", "npu"))
    assert on_npu.stdout == on_cuda.stdout and on_npu.stdout.startswith("[torch.bfloat16, torch.float32")
