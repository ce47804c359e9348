import pytest

from detector_ood import OODError
from detector_ood.core.recipe import VARIANTS, load_recipe, named_recipes


@pytest.mark.parametrize("name", named_recipes())
def test_every_named_recipe_has_all_seven_variants(name):
    flows = [load_recipe(name).variant(variant).flow for variant in VARIANTS]
    assert [(flow.base, flow.loss) for flow in flows] == list(VARIANTS.values())


@pytest.mark.parametrize(
    ("name", "variant", "expected"),
    [
        ("paper-voc", "crsb_ib", (16, 64, 30, 0.5, 0.05, 1e-4, 400, 1024)),
        ("paper-voc", "mog_ib", (16, 64, 50, 0.5, 0.05, 1e-4, 400, 1024)),
        ("paper-coco", "crsb_ib", (8, 128, 30, 0.1, 0.01, 1e-4, 200, 512)),
        ("paper-coco", "mog_ib", (8, 128, 50, 0.5, 0.01, 1e-4, 200, 1024)),
        ("paper-robot", "crsb_ib", (2, 64, 10, 0.01, 0.05, 1e-5, 200, 128)),
    ],
)
def test_the_papers_tables(name, variant, expected):
    recipe = load_recipe(name).variant(variant)
    flow, training = recipe.flow, recipe.training
    schedule = training.learning_rate, training.epochs, training.batch_size
    assert (flow.blocks, flow.width, flow.beta, flow.sigma, flow.epsilon, *schedule) == expected


def test_a_file_as_people_type_it(tmp_path):
    text = '\ufeffextends: encoder\r\nflow: {sigma: .5, beta: "1e1", learn_mixture: False, blocks: 04}\r\n'
    text += "encoder:\r\n  name: a/b\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    recipe = load_recipe(tmp_path / "mine.yaml", ["terms.support.level=0"])
    assert (recipe.flow.sigma, recipe.flow.beta, recipe.flow.learn_mixture, recipe.flow.blocks) == (0.5, 10, False, 4)
    assert recipe.views == ["logits", "backbone", "mid", "encoder", "size"]
    assert recipe.encoder.revision is None, "DINOv2's revision is not another model's"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("flow: {betta: 1}", "unknown field `betta`"),
        ("flow: {beta: '1,5'}", "flow.beta"),
        ("flow: {beta: nan}", "flow.beta"),
        ("flow: {blocks: 1000000}", "<= 64"),
        ("flow: {base: gaussian}", "must be 'ml'"),
        ("extends: mine.yaml", "circle"),
        ("extends: nothing", "no recipe 'nothing'"),
        ("flow: !!python/object/apply:os.getcwd []", "Expected `object`"),
        ("", "key: value"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
    ],
)
def test_a_wrong_recipe_is_named(tmp_path, text, words):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(OODError, match=words):
        load_recipe(tmp_path / "mine.yaml")
