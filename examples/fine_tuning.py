"""Fine-tunes a language model twice, with and without `lanewise.accelerate`, and compares the loss curves.

    python examples/fine_tuning.py [NAME or FOLDER]

It needs a GPU. The weights are f32 and the steps run under autocast, on the Python language reference.
"""

import copy
import pydoc_data.topics
import sys
from collections import Counter

import torch
import transformers

import lanewise as lw

STEPS = 50
BATCH = 8
LENGTH = 2048
TOLERANCE = 0.01  # of the loss at each step


def batches_of(tokens, steps=STEPS, batch=BATCH, length=LENGTH):
    """[step, sequence, token], from random places."""
    starts = torch.randint(len(tokens) - length, (steps, batch), generator=torch.Generator().manual_seed(0))
    return torch.tensor(tokens).unfold(0, length, 1)[starts]


def fine_tune(model, batches):
    """The loss at each step."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    losses = []
    for tokens in batches.to(model.device):
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def compare(model, batches):
    """The model's own curve, the accelerated one, and how often each of Lanewise's paths ran."""
    accelerated = lw.accelerate(copy.deepcopy(model))
    curves = fine_tune(model, batches), fine_tune(accelerated, batches)
    return *curves, sum((Counter(entry.calls) for entry in lw.report(accelerated).replaced), Counter())


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    text = "\n".join(pydoc_data.topics.topics.values())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).cuda()
    own, accelerated, calls = compare(model, batches_of(tokens))
    print("step  own     accelerated")
    for step in (0, *range(4, STEPS, 5)):
        print(f"{step + 1:4}  {own[step]:.4f}  {accelerated[step]:.4f}")
    difference = float((accelerated / own - 1).abs().max())
    print(f"The losses differ by at most {difference:.2%}. Calls of Lanewise: {dict(calls)}")
    if not difference <= TOLERANCE:
        sys.exit(f"That is over {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
