"""What shards cost in time and memory: the cost models, and the one loop that prices shards by them."""
