"""The base of every trainer: one loss function that is right in one process, under DDP and under FSDP2.

All that this package needs of the private parts of transformers' `Trainer` and of accelerate is in this file, each
with its reason. Those of TRL's `GRPOTrainer` are in `trainers/grpo.py`. setup.cfg pins the minor versions of all three.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar, final

import torch
from accelerate import DistributedType, PartialState
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from ..distributed import processes
from ..models.upload_guard import require_open

Result = TypeVar("Result")
#: The model is sharded here and not by accelerate's rules, and its checkpoints are written whole, by one process.
FSDP_CONFIG = {
    "version": 2,
    "auto_wrap_policy": "NO_WRAP",
    "state_dict_type": "FULL_STATE_DICT",
    "activation_checkpointing": False,
}


def wants_fsdp() -> bool:
    """`accelerate launch` sets this variable from its config. Under `torchrun`, the user does."""
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and processes().num_processes > 1


class LoopTrainer(Trainer):
    """Subclasses override `batch_loss`, which may call any part of the model that it is given, any number of times.

    FSDP2 cannot be undone, so it trains a copy, whose weights `fit` puts back into `given_model`. It gathers each
    block of the backbone when that runs, so all processes must run the backbone equally often.
    """

    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any):
        self.given_model = model
        super().__init__(deepcopy(model.cpu()) if wants_fsdp() else model, *args, **kwargs)

    def batch_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.compute_loss`, with the unwrapped model and under autocast."""
        return super().compute_loss(model, inputs, *args, **kwargs)

    @final
    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self.as_one_pass(model, lambda bare: self.batch_loss(bare, inputs, *args, **kwargs))

    def as_one_pass(self, model: nn.Module, job: Callable[[Any], Result]) -> Result:
        """Run `job` in the place of the model's forward pass, the only thing that DDP and FSDP2 watch."""
        with self.accelerator.autocast():
            if not isinstance(model, DistributedDataParallel | FSDPModule):
                return job(model)
            bare = model.module if isinstance(model, DistributedDataParallel) else model
            own_forward = bare.forward

            def forward(_: None) -> Result:
                # FSDP2's hooks have run for this pass, and must not run again when the job calls the model.
                with _replaced(bare, forward=own_forward, _forward_pre_hooks={}, _forward_hooks={}):
                    return job(bare)

            with _replaced(bare, forward=forward):
                return model(None)

    @contextmanager
    def blocks_gathered(self) -> Iterator[None]:
        """For sampling, which takes each process a different number of passes."""
        blocks = [block for block in _blocks(self.model) if isinstance(block, FSDPModule)]
        for block in blocks:
            block.set_reshard_after_forward(False)
            block.unshard()
        yield
        for block in blocks:
            block.reshard()
            block.set_reshard_after_forward(True)

    def release_model(self) -> None:
        """TRL and accelerate wrap the `forward` of the instance, and have no public way to undo all of that."""
        for patched in ("forward", "_original_forward", "_is_accelerate_prepared"):
            vars(self.given_model).pop(patched, None)

    def create_accelerator_and_postprocess(self) -> None:
        # With several GPUs in one process, `Trainer` would use DataParallel, which cannot split an encoded record.
        self.args._n_gpu = min(self.args.n_gpu, 1)
        if wants_fsdp() and self.args.use_cpu:
            # FSDP2 runs on a CPU, but accelerate turns it on only for what it takes to be GPUs.
            PartialState().distributed_type = DistributedType.MULTI_GPU
        super().create_accelerator_and_postprocess()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """Shard the model here, since accelerate's rules fail on a CPU and on weights that get no gradient."""
        if not self.is_fsdp_enabled:
            return super()._prepare_for_training(*args, **kwargs)
        for module in (*_blocks(self.model), self.model):
            fully_shard(module)
        # A weight that gets no gradient would have no optimizer state, without which a checkpoint does not load.
        self.model.set_reduce_scatter_unused_params(True)

        def prepare(model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
            """The model is ready. accelerate would look up its weights by address, which empty shards share."""
            self.accelerator._models.append(model)
            return model, self.accelerator.prepare_optimizer(optimizer)

        with _replaced(self.accelerator, prepare=prepare):
            return super()._prepare_for_training(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, **kwargs: Any) -> None:
        """Under FSDP2, `Trainer` saves the weights beside the optimizer too, and reads those. It needs the folder."""
        if self.is_fsdp_enabled:
            Path(output_dir or self.args.output_dir).mkdir(parents=True, exist_ok=True)
        else:
            super().save_model(output_dir, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """Each process saves its own. All must have, before the main one marks the checkpoint as whole."""
        super()._save_rng_state(output_dir)
        if self.args.world_size > 1:
            torch.distributed.barrier()

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """`push_to_hub=True` calls this while the trainer is constructed."""
        require_open(self)
        super().init_hf_repo(*args, **kwargs)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_fields: Any,
    ) -> Any:
        """Send the model alone, since the output folder holds optimizer states, pickles and logs."""
        if self.is_fsdp_enabled:
            raise NotImplementedError("Under FSDP no process has the whole model. Save it, and use `gloc publish`.")
        self.init_hf_repo(token=token, private=private)
        if not self.is_world_process_zero():
            return None
        options = {"token": token or self.args.hub_token, "revision": revision or self.args.hub_revision}
        return self.model.push_to_hub(self.hub_model_id, commit_message=commit_message, **options)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Checkpoints hold optimizer states, and stay on this machine."""

    def _send_telemetry(self) -> None:
        """TRL's trainers otherwise report each use to the Hub. Nothing leaves a machine that holds records."""


def _blocks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, Qwen3DecoderLayer)]


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
