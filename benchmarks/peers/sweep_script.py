"""A sweep as it is usually written: Hydra calls generate() for each prompt, or for each padded batch."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.config_store import ConfigStore
from transformers import AutoModelForCausalLM, AutoTokenizer


@dataclass
class Config:
    model: str
    prompts: str
    out: str
    tokens: int
    temperature: float
    top_p: float
    batch_size: int


ConfigStore.instance().store("config", Config)


@cache
def load(name: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


@hydra.main(config_name="config", version_base=None)
def main(config: Config) -> None:
    model, tokenizer = load(config.model)
    chats = [[{"role": "user", "content": text}] for text in json.loads(Path(config.prompts).read_bytes())]
    sampling = {"do_sample": True, "temperature": config.temperature, "top_p": config.top_p, "top_k": 0}
    with Path(config.out).open("a", encoding="utf-8") as out, torch.inference_mode():
        for start in range(0, len(chats), config.batch_size):
            inputs = tokenizer.apply_chat_template(
                chats[start : start + config.batch_size], add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            ids = model.generate(**inputs, min_new_tokens=config.tokens, max_new_tokens=config.tokens, **sampling)
            for answer in ids[:, inputs["input_ids"].shape[1] :]:
                out.write(json.dumps({"tokens": len(answer), "text": tokenizer.decode(answer)}) + "\n")


if __name__ == "__main__":
    main()
