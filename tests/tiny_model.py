"""Two-layer models with a real tokenizer and no weights: a Llama, an Idefics3 around it, and a BERT."""

import itertools
import json
import shutil

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = (
    "{% for tool in tools or [] %}<s>{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{% endif %}"
)
VISION_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}",
)
IMAGE_TOKENS = (56 // 14) ** 2 // 2**2 + 3  # its patches, merged two by two, and three marks around them
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "vocab_size": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "dtype": "float32",
}
WEIGHTS_BYTES = 4 * (2 * 512 * 128 + 2 * (4 * 128 * 128 + 3 * 128 * 256) + 5 * 128)  # embeddings, layers and norms


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = ["".join(letters) for letters in itertools.product("bdfgklmnprst", "aeiou", ["", "n", "r"])]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f"{word} {word}" for word in words], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def _update(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def with_vision(model, folder):
    """SmolVLM's architecture, which is one of the few that vLLM loads without torchvision."""
    shutil.copytree(model, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    _update(folder / "tokenizer_config.json", chat_template=VISION_TEMPLATE, pad_token="</s>")
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "text_config": CONFIG | {"vocab_size": tokenizer.get_vocab_size()},
        "vision_config": vision | {"image_size": 56, "patch_size": 14},
        "image_token_id": tokenizer.token_to_id("<image>"),
        "pad_token_id": 1,
        "scale_factor": 2,
        "dtype": "float32",
    }
    size = {"longest_edge": 56}
    images = {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": False}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").write_text('{"processor_class": "Idefics3Processor", "image_seq_len": 4}')
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"size": size, "max_image_size": size}))
    return folder


def as_encoder(model, folder):
    shutil.copytree(model, folder)
    _update(folder / "config.json", architectures=["BertModel"], model_type="bert", max_position_embeddings=512)
    return folder


def with_weights(model, folder):
    """A copy that has random weights on disk."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(model, folder)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    return folder
