"""The shard handler that we supply for row handlers: read, fetch, prepare, batch, call, write."""
