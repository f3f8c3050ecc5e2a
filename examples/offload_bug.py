import torch
from torch.distributed.fsdp import fully_shard

model = fully_shard(torch.nn.Embedding.from_pretrained(torch.ones(3, 1)))  # 3 rows on 2 GPUs
model.to("cpu", non_blocking=True)  # how verl 0.9.1 offloads
torch.cuda.synchronize()
print(model.weight.to_local().tolist())  # should be all ones
