from dataclasses import replace

import pytest
from conftest import PROMPT, build_run, build_soft_prompt_from_ids

import ppc


def search_names(*arguments, **options):
    return [summary.name for summary in ppc.Library().search(*arguments, **options)]


def test_saved_and_bundled_prompts_form_one_library(tiny_model, store):
    library = ppc.Library()
    store.add_run(replace(build_run(soft=b"x"), kind="comparison"), ["fox"])
    run_id = library.add(build_soft_prompt_from_ids(tiny_model, [1, 2], PROMPT), " Red \n vixen ")
    assert search_names(limit=2) == ["Red vixen", "complaint-1"]
    assert search_names("fox") == search_names("VIXEN") == ["Red vixen"]
    assert search_names("gannet", 2, 1) == ["lighthouse-4", "lighthouse-16"]
    assert (library.load("Red vixen").n, library.load("mars-64").n) == (2, 64)
    library.rename("Red vixen", "Reynard")
    assert library.search("vixen") == [] and library.search("reynard fox")[0].id == run_id


@pytest.mark.parametrize(
    ("name", "message"), [("one", "taken"), ("mars-4", "bundled"), ("x" * 81, "limit is 80")]
)
def test_an_invalid_name_is_rejected_and_adds_nothing(tiny_model, store, name, message):
    library, soft = ppc.Library(), build_soft_prompt_from_ids(tiny_model, [1], PROMPT)
    library.add(soft, "one")
    with pytest.raises(ppc.InputError, match=message):
        library.add(soft, name)
    assert len(store.search_runs()) == 1
