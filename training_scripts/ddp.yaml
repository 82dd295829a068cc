# accelerate launch --config_file training_scripts/ddp.yaml --num_processes N SCRIPT ...
# Every GPU holds the whole model. Precision and accumulation are settings of the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
