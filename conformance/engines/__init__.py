"""The integrations with vLLM and transformers."""
