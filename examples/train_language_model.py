"""A small MoE language model, under FSDP2 and expert parallelism. It resumes from DIRECTORY on any number of ranks.

torchrun --nproc-per-node 2 examples/train_language_model.py TEXT DIRECTORY STEPS
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from moe_fused import BiasBalancer, MoE, shard_moe, track


class LanguageModel(nn.Module):  # predicts a byte from the eight before it
    def __init__(self, mesh):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(256, 8), nn.RMSNorm(64), nn.Linear(64, 256)
        self.moe = shard_moe(MoE(64, 32, 8, top_k=2, shared_size=32, group=mesh, bias=BiasBalancer(8)), mesh)

    def forward(self, context):
        output, routing = self.moe(self.norm(hidden := self.embed(context).flatten(1)))
        return self.head(hidden + output), routing.aux_loss


text, directory, steps = torch.tensor(list(Path(sys.argv[1]).read_bytes())), Path(sys.argv[2]), int(sys.argv[3])
mesh = distributed.init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = fully_shard(LanguageModel(mesh), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

saved = {"steps": 0}
if latest := max(directory.glob("**/.metadata"), default=None):  # written last, so only a complete checkpoint has it
    saved["model"], saved["optimizer"] = get_state_dict(model, optimizer)
    dcp.load(saved, checkpoint_id=latest.parent)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
track(model, optimizer)  # each step then updates the balancer's bias

for step in range(saved["steps"], saved["steps"] + steps):
    starts = torch.randint(len(text) - 8, (256,), generator=torch.Generator().manual_seed(step))
    batch = text.unfold(0, 9, 1)[starts].chunk(mesh.size())[mesh.get_rank()].to(mesh.device_type)
    logits, aux_loss = model(batch[:, :8])
    loss = nn.functional.cross_entropy(logits, batch[:, 8])
    optimizer.zero_grad()
    (loss + aux_loss).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5).full_tensor()
    optimizer.step()
    distributed.all_reduce(loss := loss.detach() / mesh.size())
    if mesh.get_rank() == 0:
        print(f"step {step}: loss {loss:.6f}, gradient norm {norm:.6f}")

if steps > 0:  # into a new directory, so that an interrupted save leaves the previous checkpoint intact
    saved["model"], saved["optimizer"] = get_state_dict(model, optimizer)
    dcp.save(saved | {"steps": step + 1}, checkpoint_id=directory / f"step-{step + 1:09}")
distributed.barrier()
distributed.destroy_process_group()
