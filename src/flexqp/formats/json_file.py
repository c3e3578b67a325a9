"""Problems as strict JSON."""

import array
import io
import json
from typing import Any

import numpy as np

from flexqp.data.conversion import MAX_SIZE
from flexqp.formats import fields
from flexqp.formats.file_io import check_content_size
from flexqp.formats.json_parser import JSONParser
from flexqp.problem import Problem


def read_problem(stream: io.BufferedReader) -> Problem:
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4))) as text:
        parser = JSONParser(text)
        try:
            if parser.peek_character() != "{":
                raise ValueError('the file must hold one object, such as {"P": [[1]], "q": [0]}, and no comments.')
            tree = _read_object(parser)
            parser.check_end()
        except UnicodeDecodeError:
            raise ValueError("this is not UTF-8 text. Save it as UTF-8.") from None
    return fields.build_problem(tree)


def _read_object(parser: JSONParser, parent: str = "") -> dict[str, Any]:
    """Read an object whose dotted key is `parent`. Each key is validated before its value is read."""
    tree: dict[str, Any] = {}
    for key in parser.iterate_keys():
        if key in tree:
            raise ValueError(f"the key {key[:60]!r} is given twice.")
        dotted_key, character = f"{parent}.{key}" if parent else key, parser.peek_character()
        if not fields.is_data_key(key, parent):
            parser.skip_value()
            tree[key] = None
        elif character == "{":
            tree[key] = _read_object(parser, dotted_key)
        elif character == "[":
            tree[key] = _read_strings(parser, dotted_key) if "names" in dotted_key else _read_array(parser, dotted_key)
        else:
            tree[key] = parser.read_scalar()
        if dotted_key == fields.VERSION_KEY:
            fields.check_version(tree[key])
    return tree


def _read_strings(parser: JSONParser, key: str) -> list[str]:
    strings: list[str] = []
    for batch in parser.iterate_batches():
        if batch is None:
            batch = [parser.read_scalar() if parser.peek_character() not in ("[", "{") else None]
        if not all(isinstance(element, str) for element in batch) or len(strings) + len(batch) > MAX_SIZE:
            raise ValueError(f"{key} must be a list of strings, with at most {MAX_SIZE:,} entries.")
        strings += batch
    return strings


def _read_array(parser: JSONParser, key: str, depth: int = 1) -> np.ndarray:
    """Read nested lists of numbers into a float64 array."""
    values, length, element_shape = array.array("d"), 0, None
    for batch in parser.iterate_batches():
        if batch is not None:
            elements = fields.convert_to_numbers(key, batch)
        elif parser.peek_character() not in ("[", "{"):
            elements = fields.convert_to_numbers(key, [parser.read_scalar()])
        elif parser.peek_character() == "[" and depth < 3:
            elements = _read_array(parser, key, depth + 1)[np.newaxis]
        else:
            raise fields.create_number_error(key, "it contains an object, or lists that are nested too deeply")
        if length and elements.shape[1:] != element_shape:
            raise fields.create_number_error(key, "its rows differ in length")
        length, element_shape = length + len(elements), elements.shape[1:]
        check_content_size(8 * (len(values) + elements.size))
        values.frombytes(elements.tobytes())
    return np.asarray(values).reshape(length, *element_shape or ())


def _convert_to_strict_json(value: Any) -> Any:
    """Return built-in Python values, with the strings "inf", "-inf" and "nan" for non-finite numbers."""
    if isinstance(value, dict):
        return {key: _convert_to_strict_json(item) for key, item in value.items()}
    if not isinstance(value, np.ndarray | float):
        return value
    numbers = np.asarray(value)
    if (is_special := ~np.isfinite(numbers)).any():
        numbers = numbers.astype(object)
        numbers[is_special] = [str(number) for number in numbers[is_special]]
    return numbers.tolist()


def format_json(tree: dict[str, Any]) -> str:
    """Return `tree` as strict JSON, with one top-level key per line."""
    items = _convert_to_strict_json(tree).items()
    lines = (f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in items)
    return "{\n" + ",\n".join(lines) + "\n}\n"


def encode_problem(problem: Problem) -> bytes:
    return format_json(fields.convert_to_tree(problem)).encode()
