# Several machines. Run this on each, with its own --machine_rank, from 0:
#   accelerate launch --config_file configs/accelerate/multi-node.yaml --num_machines 4 --num_processes 32 \
#       --machine_rank 0 --main_process_ip FIRST_NODE -m hf_fsdp2_trainer.train RECIPE
# num_processes counts over all machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
