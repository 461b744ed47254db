"""The compute kernels: each puts some of a rank's shards behind one TBE."""
