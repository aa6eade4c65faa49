import pytest

from pdserve.diagnosis.redaction import redact


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN=s3cret",
        "AWS_SECRET_ACCESS_KEY: s3cret",
        "password: 'a s3cret'",
        "api_key: |\n    s3cret",
        "server_args={'api_key': 's3cret', 'port': 1}",
        '{"evidence": "{\\"api_key\\": \\"s3cret\\"}"}',
        "sglang serve --api-key s3cret",
        '["--admin-api-key", "s3cret"]',
        "- --api-key\n  - s3cret",
        "--control-plane-api-keys=id:name:admin:s3cret",
        "Authorization: Bearer s3cret",
        "https://me:s3cret@proxy:3128",
        "https://bucket/file?X-Amz-Signature=s3cret&a=1",
        "using hf_abcdefghijklmnops3cret now",
        "-----BEGIN RSA PRIVATE KEY-----\ns3cret\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_is_known_by_its_shape(text):
    assert "s3cret" not in redact(text)


def test_what_is_no_secret_is_kept():
    text = "#new-token: 4, token usage: 0.1, max_tokens=5 'api_key': None KeyError: 'x' http://h:1/"
    assert redact(text) == text
