"""`kv.distributed` between real processes, and its decisions for NCCL."""
