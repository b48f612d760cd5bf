"""`generate` of transformers' Llama, Mistral, Qwen2 and Qwen3, on the decode operators.

transformers still reads the arguments and prepares the call. `patch` takes over only its loop over the tokens, once
`families` has recognised the model and `request` the call. `loop` then runs the `prompt`, and a `decoder`'s steps.
"""

from lanewise.models.generation.families import can_generate, formats
from lanewise.models.generation.patch import plan

__all__ = ["can_generate", "formats", "plan"]
