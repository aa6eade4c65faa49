from pdserve.cli.options import Json, print_json


def run(as_json: Json = False) -> None:
    """Print the JSON Schema of topology files."""
    from pdserve.topology.schema import json_schema

    print_json(json_schema())
