"""A chat with Hugging Face's SmolLM2 on a GPU. It needs `pip install "transformers>=5"`. An empty line ends it."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import lanewise

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = lanewise.accelerate(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).cuda())
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

messages = []
while question := input("> "):
    messages.append({"role": "user", "content": question})
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    tokens = model.generate(**prompt, streamer=streamer, max_new_tokens=512, do_sample=True, temperature=0.3)
    answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
