"""KV pages and the prefix cache. Nothing here touches a tensor."""
