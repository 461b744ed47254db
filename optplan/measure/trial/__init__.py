"""What `optplan trial` runs: TorchRec's plan and some of ours, in turns on the job's own cluster."""
