"""A real vocabulary against its model's own tokenizer. It downloads, so run it by name:

pip install huggingface_hub tokenizers && pytest tests/tables/check_bert_vocabulary.py
"""

import torchmx

MODEL = "google-bert/bert-base-multilingual-cased"


def test_every_token_gets_the_tokenizers_id():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    table = torchmx.index_table_from_file(hf_hub_download(MODEL, "vocab.txt"))
    expected = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).get_vocab()
    assert len(table) == len(expected) == 119547
    assert table(list(expected)).tolist() == list(expected.values())
