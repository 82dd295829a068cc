"""All that travels in a checkpoint. Importing it lets the auto classes and `pipeline` work without remote code."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor
from transformers.pipelines import PIPELINE_REGISTRY

from .configuration_gloc_ehr import PIPELINE_TASK, GlocEhrConfig
from .ehr_records import RecordError
from .modeling_gloc_ehr import GlocEhrForCausalLM, GlocEhrModel
from .pipeline_gloc_ehr import EhrQuestionAnsweringPipeline
from .processing_gloc_ehr import GlocEhrProcessor

__all__ = [
    "EhrQuestionAnsweringPipeline",
    "GlocEhrConfig",
    "GlocEhrForCausalLM",
    "GlocEhrModel",
    "GlocEhrProcessor",
    "RecordError",
]

AutoConfig.register(GlocEhrConfig.model_type, GlocEhrConfig, exist_ok=True)
AutoModel.register(GlocEhrConfig, GlocEhrForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(GlocEhrConfig, GlocEhrForCausalLM, exist_ok=True)
AutoProcessor.register(GlocEhrConfig, GlocEhrProcessor, exist_ok=True)
PIPELINE_REGISTRY.register_pipeline(
    PIPELINE_TASK, pipeline_class=EhrQuestionAnsweringPipeline, pt_model=AutoModelForCausalLM, type="multimodal"
)
