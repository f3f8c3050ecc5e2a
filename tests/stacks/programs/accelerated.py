"""A plain loop under `accelerate launch`."""

import reference
import torch
from accelerate import Accelerator

accelerator = Accelerator()
assert (
    accelerator.device.type == torch.accelerator.current_accelerator().type and accelerator.num_processes == 2
)
model = reference.network()
model, optimizer = accelerator.prepare(model, reference.optimizer_for(model))
reference.train(
    model, optimizer, accelerator.device, accelerator.process_index, 2, backward=accelerator.backward
)
gathered = accelerator.gather(torch.full((2, 1), accelerator.process_index, device=accelerator.device))
assert gathered.tolist() == [[0], [0], [1], [1]]
accelerator.save_state("state")
accelerator.wait_for_everyone()
accelerator.load_state("state")
state = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    reference.assert_trained(state)
accelerator.end_training()
