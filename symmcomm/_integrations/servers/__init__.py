"""The plugins for vLLM and SGLang. docs/servers.md describes them."""
