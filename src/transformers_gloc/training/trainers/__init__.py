"""Trainers, which take a model, a config and a dataset as TRL's do, with their collators and rewards."""

from .grpo import GlocEhrGRPOCollator, GlocEhrGRPOConfig, GlocEhrGRPOTrainer
from .rewards import correctness_reward, evidence_reward, format_reward, gloc_ehr_reward
from .sft import GlocEhrSFTCollator, GlocEhrSFTConfig, GlocEhrSFTTrainer

__all__ = ["GlocEhrGRPOCollator", "GlocEhrGRPOConfig", "GlocEhrGRPOTrainer"]
__all__ += ["GlocEhrSFTCollator", "GlocEhrSFTConfig", "GlocEhrSFTTrainer"]
__all__ += ["correctness_reward", "evidence_reward", "format_reward", "gloc_ehr_reward"]
