"""What the job's ten workers would each import. The process that forks them does it once."""

import gc

import transformers.models.llama.modeling_llama  # noqa: F401
import verl.trainer.ppo.v1  # noqa: F401

gc.freeze()  # verl collects garbage several times a step, and would search all these modules each time.
