"""Every public function raises InputError, and nothing else, for a wrong type or value."""

import inspect
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import PROMPT, build_soft_prompt_from_ids

import ppc

SEED = 0
RECORD_TYPES = {"InputError", "Model", "Progress", "SoftPrompt", "Token"}  # ppc constructs these
METHODS = [
    *("SoftPrompt.load", "SoftPrompt.save", "SoftPrompt.from_bytes"),
    *("Library.search", "Library.load", "Library.add", "Library.rename"),
]
FUNCTIONS = sorted({*ppc.__all__, *METHODS} - RECORD_TYPES)
# No parameter accepts any of these.
INVALID_VALUES = [
    *(object(), {"key": 1}, {1}, 1j, b"\xff", np.zeros((2, 2)), torch.zeros(2), iter([1])),
    *([object()], [[None]], ["text", 5], [{"role": 5, "content": 5}], "\ud800", "x" * 200_001),
    *(math.nan, math.inf, -1, -0.5, 10**400, lambda first, second, third: None),
]
# These are invalid too, unless the parameter's annotation has the given name.
VALUES_BY_TYPE = {"None": None, "bool": True, "str": "text", "float": 0.75, "PathLike": Path("a")}


@pytest.fixture(scope="module")
def valid_arguments(model_directories, tmp_path_factory):
    model = ppc.load_model(model_directories["gpt2"], "cpu", torch.float32)
    soft = build_soft_prompt_from_ids(model, [1, 2], PROMPT)
    path = tmp_path_factory.mktemp("arguments") / "rows.csv"
    path.write_text("text,label\n" + "".join(f"Row {i},{i % 2}\n" for i in range(8)))
    arguments = {"model": model, "soft": soft, "parts": [soft, "So"], "n": 2, "steps": 1}
    arguments |= {"text": PROMPT, "toward": PROMPT, "away": PROMPT.upper(), "toward_label": "1"}
    arguments |= {"steering": ppc.Steering("Kind.", "Rude!"), "path": path, "inputs": ["So"]}
    arguments |= {"scorer": lambda texts: [0.5] * len(texts), "output_directory": path.parent}
    return arguments | {"content": soft.to_bytes(), "new_name": "b", "max_new_tokens": 1}


def get_function(name, valid_arguments):
    """Return the function, and valid values for the parameters that need one."""
    owner_name, _, attribute = name.rpartition(".")
    owner, arguments = ppc, dict(valid_arguments)
    if owner_name == "Library":
        (owner := ppc.Library()).add(arguments["soft"], "a")
        arguments["name"] = "b" if attribute == "add" else "a"
    elif owner_name == "SoftPrompt":
        owner, arguments["path"] = arguments["soft"], "soft.safetensors"
        owner.save(arguments["path"])
    elif name == "smallest":
        arguments |= {"text": "Red", "effort": "instant"}
    elif name == "load_model":
        arguments["name"] = arguments["model"].name
    elif name == "compress_pair":
        arguments["form"] = "embedding"
    elif name == "load_steering":
        arguments["n"] = "hard"
    elif name == "measure_fidelity":
        arguments["horizon"] = 64
    function = getattr(owner, attribute)
    parameters = inspect.signature(function).parameters
    return function, {key: value for key, value in arguments.items() if key in parameters}


def list_invalid_values(parameter):
    annotation = str(getattr(parameter.annotation, "__value__", parameter.annotation))
    if parameter.default is None:
        annotation += " None"
    return INVALID_VALUES + [
        value for key, value in VALUES_BY_TYPE.items() if key not in annotation
    ]


def call_with_changes(function, arguments, changes):
    """Return None if the call raises InputError, and otherwise a description of the result."""
    try:
        function(**arguments | changes)
    except ppc.InputError:
        return None
    except Exception as error:
        return f"{error!r:.200}"
    return "no error"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_invalid_arguments_raise_input_error(valid_arguments, name, tmp_path, monkeypatch):
    """Each parameter gets each invalid value, and then random subsets get random ones."""
    monkeypatch.chdir(tmp_path)
    (function, arguments), generator = get_function(name, valid_arguments), random.Random(SEED)
    parameters = inspect.signature(function).parameters
    values = {key: list_invalid_values(parameter) for key, parameter in parameters.items()}
    cases = [{key: index} for key in values for index in range(len(values[key]))]
    for _ in range(20 * bool(values)):
        keys = generator.sample(list(values), generator.randint(1, len(values)))
        cases.append({key: generator.randrange(len(values[key])) for key in keys})
    failures = [
        (case, result)
        for case in cases
        if (
            result := call_with_changes(
                function, arguments, {k: values[k][i] for k, i in case.items()}
            )
        )
    ]
    assert failures == []
    assert call_with_changes(function, arguments, {}) == "no error"


@pytest.mark.parametrize("scorer", [len, list, lambda texts: [2] * len(texts)])
def test_a_scorer_with_invalid_results_is_refused(valid_arguments, scorer):
    with pytest.raises(ppc.InputError, match="scorer must"):
        ppc.train_pair(valid_arguments["model"], "Kind.", "Rude!", 1, scorer=scorer, steps=1)
