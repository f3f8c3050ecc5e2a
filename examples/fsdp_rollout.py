"""An asynchronous RL job that survives its trainer's death.

Two FSDP2 ranks train a small Hugging Face model, while another process generates from weights that are at most LAG
versions old. One rank is killed on the way. The trainer resumes from a checkpoint, and the rollout process follows.

It needs three GPUs. Without them: devsafe sim --devices 3 -- python examples/fsdp_rollout.py
"""

import os
import pickle
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import Qwen3Config, Qwen3ForCausalLM

import devsafe

RANKS, STEPS, SAMPLES, PROMPT, ANSWER = 2, 7, 16, 2, 4
LIKED = 8  # The reward is the share of an answer's tokens that are below this one.
LAG = 1  # A step trains on a rollout from its own version, or from one that is at most this much older.
SAVE_EVERY, ATTEMPTS, PATIENCE_SECONDS = 3, 2, 300
KILLED_AT = 6  # Stands for a preemption. Delete it in your copy.


def make_model(device: torch.device) -> Qwen3ForCausalLM:
    sizes = {"vocab_size": 33, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    return Qwen3ForCausalLM(Qwen3Config(**sizes, **heads, tie_word_embeddings=True)).to(device)


def log_probs(model: Qwen3ForCausalLM, tokens: torch.Tensor) -> torch.Tensor:
    scores = model(tokens[:, :-1], use_cache=False).logits.log_softmax(-1)
    return scores.gather(2, tokens[:, 1:, None])[:, PROMPT - 1 :, 0]


def rewards(tokens: torch.Tensor) -> torch.Tensor:
    return (tokens[:, PROMPT:] < LIKED).float().mean(1)


def send(batch: dict[str, Any], path: Path) -> None:
    """Through a file, since a queue can stay locked by a reader that is killed."""
    path.with_suffix(".part").write_bytes(pickle.dumps(devsafe.share(batch)))
    path.with_suffix(".part").replace(path)


def receive(path: Path, device: torch.device) -> dict[str, Any]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"No rollout has come as {path}. Try `devsafe status`.")
        time.sleep(0.01)
    return pickle.loads(path.read_bytes()).open(device)


def resume(model: Qwen3ForCausalLM, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Load the last whole checkpoint, if there is one, and give the number of steps that it has taken."""
    done = max((int(file.parent.name) for file in folder.glob("checkpoints/*/.metadata")), default=0)
    if done:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / f"checkpoints/{done}")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return done


def learn(model: Qwen3ForCausalLM, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> None:
    own = slice(dist.get_rank(), None, RANKS)
    # The rollout may be from older weights, so each token is weighted by how much likelier it is now.
    ratios = (log_probs(model, batch["tokens"][own]) - batch["log_probs"][own]).exp()
    optimizer.zero_grad()
    (-batch["advantages"][own, None] * ratios.clamp(max=2)).mean().backward()
    optimizer.step()


def train(rank: int, name: str, folder: Path, attempt: int) -> None:
    os.environ["LOCAL_RANK"] = str(rank)  # as torchrun would
    device = devsafe.resolve_device()
    torch.accelerator.set_device_index(device.index)
    store = (folder / f"store-{attempt}").as_uri()
    dist.init_process_group(init_method=store, rank=rank, world_size=RANKS, device_id=device)
    torch.manual_seed(0)
    model = make_model(device)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    fingerprints: dict[int, dict[str, int]] = {}  # of the versions that a rollout may still come from

    with devsafe.WeightPublisher(model, name=name) as publisher:
        for step in range(resume(model, optimizer, folder) + 1, STEPS + 1):
            if (attempt, step, rank) == (0, KILLED_AT, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            publisher.publish(step)
            fingerprints[step] = devsafe.fingerprint(model)
            assert fingerprints[step] != fingerprints.get(step - 1), "The weights have stopped changing."
            if not publisher.wait_for(step - LAG, timeout=PATIENCE_SECONDS):
                raise TimeoutError(f"A worker has fallen behind: {publisher.subscribers}")

            path = folder / f"{publisher.run_id}-{step}.rollout"
            batch = receive(path, device)
            assert batch["run_id"] == publisher.run_id and batch["version"] >= step - LAG
            assert batch["fingerprint"] == fingerprints[batch["version"]], "It sampled from other weights."
            fingerprints.pop(step - LAG - 1, None)
            learn(model, optimizer, batch)

            if step % SAVE_EVERY == 0:
                weights, moments = get_state_dict(model, optimizer)
                dcp.save(
                    {"model": weights, "optimizer": moments}, checkpoint_id=folder / f"checkpoints/{step}"
                )
            if rank == 0:  # Every rank has read the rollout by now, since they have summed its gradients.
                path.unlink()
                earned = f"version {batch['version']} earned {batch['reward']:.2f}"
                print(f"Run {publisher.run_id}, step {step}: {earned}.", flush=True)
    dist.destroy_process_group()


@torch.no_grad()
def generate(name: str, folder: Path) -> None:
    torch.manual_seed(1)
    device = devsafe.explain_device(env={**os.environ, "LOCAL_RANK": str(RANKS)}).device
    model = make_model(device).eval()
    prompts = torch.ones(SAMPLES, PROMPT, dtype=torch.int64, device=device)
    run_id, step = None, 0  # `step` is the one that the next rollout is for.

    with devsafe.WeightSubscriber(name, model, timeout=PATIENCE_SECONDS, follow=True) as weights:
        while True:
            try:
                weights.pull()  # the latest, if there is a newer one
                weights.pull(timeout=None, at_least=step - LAG)
            except devsafe.PeerGoneError:  # A follower gets this only when the trainer has finished.
                return
            if weights.run_id != run_id:
                run_id, step = weights.run_id, weights.version
            tokens = model.generate(prompts, max_new_tokens=ANSWER, do_sample=True, top_k=0)
            reward = rewards(tokens)
            batch = {
                "run_id": weights.run_id,
                "version": weights.version,
                "fingerprint": devsafe.fingerprint(model),
                "tokens": tokens,
                "log_probs": log_probs(model, tokens),
                "advantages": reward - reward.mean(),
                "reward": reward.mean().item(),
            }
            send(batch, folder / f"{run_id}-{step}.rollout")
            step += 1


def main() -> None:
    name = f"policy-{os.getpid()}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        context = torch.multiprocessing.get_context("spawn")
        worker = context.Process(target=generate, args=(name, folder), daemon=True)
        worker.start()
        for attempt in range(ATTEMPTS):
            try:
                torch.multiprocessing.spawn(train, (name, folder, attempt), RANKS)
                break
            except torch.multiprocessing.ProcessExitedException as error:
                print(f"The trainer has died: {error}", flush=True)
        else:
            raise SystemExit(f"The trainer has died {ATTEMPTS} times.")
        worker.join()
        assert worker.exitcode == 0
    print(f"One rollout process followed {attempt + 1} runs to step {STEPS}, and every fingerprint agreed.")


if __name__ == "__main__":
    main()
