# Every GPU of one machine:
#   accelerate launch --config_file configs/accelerate/one-node.yaml --num_processes 8 -m hf_fsdp2_trainer.train RECIPE
# This file only starts the processes. Sharding and precision belong to the recipe or the trainer's arguments.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 8
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
