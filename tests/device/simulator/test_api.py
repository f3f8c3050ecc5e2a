"""The values and errors of `torch.cuda`'s less common corners."""

import ctypes
import mmap

import pytest
import torch
from torch.cuda import comm, nccl


def test_an_event_learns_its_card_when_it_is_recorded():
    last, event = torch.cuda.device_count() - 1, torch.cuda.Event()
    assert (event.device, event.cuda_event) == (None, 0)
    event.record(torch.cuda.Stream(last))
    assert event.device == torch.device("cuda", last) and event.cuda_event


def test_elapsed_time_needs_finished_events(stall):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    stall()
    end.record()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_stream_handles_and_priorities():
    stream = torch.cuda.Stream(priority=-1)
    assert stream.priority == -1 and torch.cuda.default_stream().cuda_stream == 0
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream and torch.cuda.current_stream().priority == -1
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.cuda_stream)):
        assert torch.cuda.current_stream().cuda_stream == stream.cuda_stream != 0
    assert len({stream, torch.cuda.current_stream(), torch.cuda.default_stream()}) == 2


def test_a_stream_from_the_runtime_is_outside_torchs_pool():
    runtime, handle = torch.cuda.cudart(), ctypes.c_void_p()
    torch.cuda.check_error(runtime.cudaStreamCreate(ctypes.addressof(handle)))
    stream = torch.cuda.ExternalStream(handle.value)
    assert stream.cuda_stream not in {0, *(torch.cuda.Stream().cuda_stream for _ in range(33))}
    with torch.cuda.stream(stream):
        assert torch.ones(2, device="cuda").sum().item() == 2
    torch.cuda.check_error(runtime.cudaStreamDestroy(handle.value))


def test_torch_checks_the_arguments():
    with pytest.raises(TypeError, match="must be `float`"):
        torch.cuda.set_per_process_memory_fraction(1)
    with pytest.raises(ValueError, match="specified index"):
        torch.cuda.set_device("cuda")
    with pytest.raises(ValueError, match="Expected a cuda device"):
        torch.cuda.synchronize("cpu")
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.cuda.get_device_properties(99)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(99)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sync_debug_mode_finds_the_waits():
    x = torch.ones(2, device="cuda")
    try:
        torch.cuda.set_sync_debug_mode("error")
        (x + 1).to("cpu", non_blocking=True)
        for wait in (x.cpu, x.nonzero, x.sum().item):
            with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
                wait()
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="called a synchronizing CUDA operation"):
            assert x.tolist() == [1, 1]
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_raw_allocations_are_counted():
    before = torch.cuda.memory_allocated()
    address = torch.cuda.caching_allocator_alloc(1024)
    assert torch.cuda.memory_allocated() == before + 1024
    assert "Allocated memory" in torch.cuda.memory_summary()
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == before


def test_registered_memory_is_pinned_until_it_is_unregistered():
    runtime, page = torch.cuda.cudart(), torch.frombuffer(mmap.mmap(-1, 4096), dtype=torch.uint8)
    torch.cuda.check_error(runtime.cudaHostRegister(page.data_ptr(), 4096, 0))
    assert page.is_pinned()
    torch.cuda.check_error(runtime.cudaHostUnregister(page.data_ptr()))
    assert not page.is_pinned()
    with pytest.raises(torch.cuda.CudaError, match=r"out of memory \(2\)"):
        torch.cuda.check_error(2)


def test_a_typed_constructor_aliases_a_tensor_of_its_own_type():
    x = torch.ones(2, device="cuda")
    assert torch.cuda.FloatTensor(x).data_ptr() == x.data_ptr()
    with pytest.raises(TypeError):
        torch.cuda.FloatTensor(x.cpu())


def test_collectives_within_one_process(two_cards):
    def on_each(*rows):
        return [torch.tensor(row, dtype=torch.float32, device=index) for index, row in enumerate(rows)]

    def values(tensors):
        return [tensor.tolist() for tensor in tensors]

    parts, wholes, halves = on_each([1, 2], [10, 20]), on_each([0] * 4, [0] * 4), on_each([0], [0])
    nccl.all_gather(parts, wholes)
    nccl.reduce_scatter(parts, halves)
    assert values(wholes) == [[1, 2, 10, 20]] * 2 and values(halves) == [[11], [22]]
    assert comm.reduce_add(parts, destination=1).tolist() == [11, 22]
    assert values(comm.scatter(parts[1], out=halves)) == [[10], [20]]
    assert comm.gather(parts[::-1], out=wholes[0]).tolist() == [10, 20, 1, 2]
    nccl.broadcast(halves, root=0)
    nccl.all_reduce(parts)
    assert values(halves) == [[10]] * 2 and values(parts) == [[11, 22]] * 2


def test_failed_allocations_are_counted():
    torch.cuda.init()
    torch.cuda.reset_accumulated_memory_stats()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**42, device="cuda")
    assert torch.cuda.memory_stats()["num_ooms"] == 1


def test_the_settings_of_nvidias_libraries():
    assert torch.backends.cudnn.is_available() and torch.backends.cudnn.version() >= 90000
    settings = torch.backends.cuda
    for prefer, name in (
        (settings.preferred_linalg_library, "cusolver"),
        (settings.preferred_blas_library, "cublaslt"),
    ):
        before = prefer()
        assert prefer(name).name.lower() == name
        prefer(before)
    plans = settings.cufft_plan_cache
    plans.clear()
    before, plans.max_size = plans.max_size, 3
    assert (plans.size, plans.max_size) == (0, 3)
    plans.max_size = before


def test_a_traced_graph_can_free_a_storage():
    x = torch.ones(256, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.ops.inductor.resize_storage_bytes_(x, 0)
    assert torch.cuda.memory_allocated() == before - 1024


def test_the_peak_number_of_allocations():
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["allocation.all.peak"]
    assert len([torch.empty(1, device="cuda") for _ in range(3)]) == 3
    assert torch.cuda.memory_stats()["allocation.all.peak"] == before + 3
