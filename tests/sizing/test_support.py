import pytest
from model_files import shape_of

from pdserve.sizing.support import support


@pytest.mark.parametrize(
    ("changes", "servable", "said"),
    [
        ({}, True, "own implementation"),
        ({"architectures": ["BloomForCausalLM"]}, None, "will try transformers"),
        ({"architectures": ["BertForMaskedLM"]}, False, "not a decoder"),
        ({"is_encoder_decoder": True}, False, "not a decoder"),
        ({"architectures": None}, False, "names no"),
        ({"quantization_config": {"quant_method": "exl2"}}, False, "no loader for exl2"),
    ],
)
def test_support(changes, servable, said):
    verdict = support(shape_of("Llama-3.1-8B", **changes))
    assert verdict.servable is servable
    assert said in verdict.reason
