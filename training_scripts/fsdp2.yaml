# accelerate launch --config_file training_scripts/fsdp2.yaml --num_processes N SCRIPT ...
# The GPUs divide the weights, gradients and optimizer among them. Precision and checkpointing are settings of the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_state_dict_type: FULL_STATE_DICT
