"""The linear program that sees bin packing. A pattern is a set of large shards that share a rank."""
