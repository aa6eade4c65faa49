"""What a row may ask for."""

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# For each endpoint, the least request that shows whether a server still works.
CANARIES: dict[str, dict[str, object]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
}
ENDPOINTS = tuple(CANARIES)
