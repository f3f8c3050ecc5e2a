"""SGLang's `Engine` and, in a process for each rank, its own model, updater and update session.

What lies between them needs kernels, so pipes stand in for the tokenizer manager and the scheduler's loop.
"""

import asyncio
import multiprocessing
from functools import partial
from types import SimpleNamespace

import tests.sglang.absent  # noqa: F401  # isort: skip

import torch
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from devsafe.integrations.sglang import LOADER

RANKS = 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def settings(folder):
    return ServerArgs(
        model_path=str(folder),
        tp_size=RANKS,
        device=DEVICE,
        dtype="bfloat16",
        attention_backend="torch_native",
        skip_tokenizer_init=True,
        custom_weight_loader=[LOADER],
    )


def serve(pipe, folder, rank):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import (
        init_distributed_environment,
        initialize_model_parallel,
        set_custom_all_reduce,
    )
    from sglang.srt.layers import dual_gemm
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.model_loader import get_model

    arguments = settings(folder)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    torch.get_device_module(DEVICE).set_device(rank)
    # Both would compile kernels, which only a forward pass uses.
    set_custom_all_reduce(False)
    dual_gemm.is_cuda = lambda: False
    init_distributed_environment(RANKS, rank, (folder / "ranks").as_uri(), rank, backend="gloo")
    initialize_model_parallel()
    config = ModelConfig.from_server_args(arguments)
    model = get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig(DEVICE, rank))
    runner = SimpleNamespace(device=DEVICE)
    runner.weight_updater = WeightUpdater(
        tp_rank=rank,
        device=DEVICE,
        gpu_id=rank,
        model_config=config,
        custom_weight_loaders=arguments.custom_weight_loader,
        get_model=lambda: model,
        update_model_fields=None,
        recapture_cuda_graph=None,
        get_model_runner=lambda: runner,
    )
    flushes = []
    manager = SchedulerWeightUpdaterManager(
        tp_worker=SimpleNamespace(
            model_runner=runner,
            weight_update_runners=lambda: [("target", runner)],
            deserialize_own_rank=partial(TpModelWorker.deserialize_own_rank, None),
        ),
        draft_worker=None,
        memory_saver_adapter=None,
        flush_cache=lambda **options: flushes.append(options) or True,
        is_fully_idle=None,
        scheduler=SimpleNamespace(
            wait_for_launched_forward=lambda: None, record_weight_version_change=lambda new_version: None
        ),
    )
    while True:
        method, request = pipe.recv()
        if method == "inspect":
            pipe.send(({name: x.float().tolist() for name, x in model.named_parameters()}, len(flushes)))
        else:
            reply = getattr(manager, method)(request)  # As in the scheduler, an error ends the rank.
            pipe.send((reply.success, reply.message))


class Ranks:
    """Stands where the tokenizer manager does. `before_loading` runs just before the ranks are asked to load."""

    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self.pipes, self.processes, self.before_loading = [], [], lambda: None
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=serve, args=(theirs, folder, rank), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def ask(self, method, request=None):
        for pipe in self.pipes:
            pipe.send((method, request))
        assert all(pipe.poll(300) for pipe in self.pipes), "a rank is silent"
        return [pipe.recv() for pipe in self.pipes]

    async def begin_weight_update(self, request, _):
        return self.ask("begin_weight_update", request)[0]

    async def update_weights_from_tensor(self, request, _):
        self.before_loading()
        return self.ask("update_weights_from_tensor", request)[0]

    async def end_weight_update(self, request, _):
        return self.ask("end_weight_update", request)[0]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def start(folder):
    ranks = Ranks(folder)
    from sglang.srt.entrypoints.engine import Engine

    engine = Engine.__new__(Engine)
    engine.tokenizer_manager, engine.loop = ranks, asyncio.new_event_loop()
    engine.server_args = settings(folder)
    publish(engine.server_args, role="tokenizer")
    return engine
