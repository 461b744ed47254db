"""The rung that sees bin packing: branch and price over patterns, which are the large shards that share a rank."""
