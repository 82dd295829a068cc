"""All that travels in a checkpoint. Importing it lets the auto classes and `pipeline` work without remote code."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoProcessor
from transformers.pipelines import PIPELINE_REGISTRY

from .configuration_gloc_ehr import PIPELINE_TASK, GlocEhrConfig
from .configuration_hbert import HBertConfig
from .ehr_records import RecordError
from .modeling_gloc_ehr import GlocEhrForCausalLM, GlocEhrModel
from .modeling_hbert import HBertForPhenotyping, HBertForPreTraining, HBertModel
from .pipeline_gloc_ehr import EhrQuestionAnsweringPipeline
from .processing_gloc_ehr import GlocEhrProcessor
from .processing_hbert import HBertProcessor

__all__ = [
    "EhrQuestionAnsweringPipeline",
    "GlocEhrConfig",
    "GlocEhrForCausalLM",
    "GlocEhrModel",
    "GlocEhrProcessor",
    "HBertConfig",
    "HBertForPhenotyping",
    "HBertForPreTraining",
    "HBertModel",
    "HBertProcessor",
    "RecordError",
]

AutoConfig.register(GlocEhrConfig.model_type, GlocEhrConfig, exist_ok=True)
AutoModel.register(GlocEhrConfig, GlocEhrForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(GlocEhrConfig, GlocEhrForCausalLM, exist_ok=True)
AutoProcessor.register(GlocEhrConfig, GlocEhrProcessor, exist_ok=True)
PIPELINE_REGISTRY.register_pipeline(
    PIPELINE_TASK, pipeline_class=EhrQuestionAnsweringPipeline, pt_model=AutoModelForCausalLM, type="multimodal"
)

AutoConfig.register(HBertConfig.model_type, HBertConfig, exist_ok=True)
AutoModel.register(HBertConfig, HBertModel, exist_ok=True)
AutoModelForSequenceClassification.register(HBertConfig, HBertForPhenotyping, exist_ok=True)
AutoProcessor.register(HBertConfig, HBertProcessor, exist_ok=True)
