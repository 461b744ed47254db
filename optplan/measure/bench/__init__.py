"""What `optplan bench` runs: a job scaled down to this machine, as a small network on synthetic batches."""
