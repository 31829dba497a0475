import jax
import numpy as np
import pytest
from file_cases import NUMBERED, TABLE, outcomes, with_a_long_row, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

import bellman_jax as bj

HEADER = "state,action,next_state,probability,reward\n"
LISTED = [
    ("high", "wait", "gone", 0.5, 0),
    ("high", "wait", "low", 0.5, 3),
    ("low", "charge", "high", 1, 1234.5),
    ("low", "wait", "high", 0.75, -2),
    ("low", "wait", "low", 0.25, 1.5),
]
SEMICOLONS = TABLE.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    return lambda text, *arguments, **options: bj.load(write_files(tmp_path, {".csv": text}), *arguments, **options)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r").rstrip(),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.replace(",", ";"),
        SEMICOLONS,
        SEMICOLONS.replace("1234", "1.234").replace("-", "−"),
        SEMICOLONS.replace("1234", "1\u00a0234").replace("0,25", "25 %").replace("0,75", "3/4"),
        '"' + SEMICOLONS.replace(";", '","').replace("\n", '"\n"')[:-1],
        TABLE.replace("1234.5", '"1,234.5"'),
        'sep=;\nThe robot\'s "state, action" model;;\n\n'
        + SEMICOLONS.replace("\nhigh", "\n;;;;\n \n\nhigh")
        + ";;;;\n",
        TABLE.replace(HEADER, "State,ACTION,Next State,Probability,Reward\n"),
        TABLE.replace(HEADER, "idstatefrom,idaction,idstateto,probability,reward\n"),
        TABLE.replace("\n", ",\n").replace("reward,", "reward"),
        TABLE.replace("\n", ',"two\nlines"\n').replace('"two\nlines"', "note", 1),
        "".join(",".join(line.split(",")[::-1]) + "\n" for line in TABLE.splitlines()),
    ],
    ids=range(17),
)
def test_a_table_as_people_save_it_gives_the_clean_model(load, text):
    mdp = load(text, 0.9)
    assert (mdp.state_names, mdp.action_names) == (("low", "high", "gone"), ("wait", "charge"))
    assert outcomes(mdp) == LISTED
    assert mdp.terminal.tolist() == [False, False, True]


def test_numbers_keep_their_places_in_any_order_of_rows(load):
    mdp = load(HEADER + "3,2,0,0.5,1\n1.0,0,3,1,2\n3,2,1,0.5,1\n", [0.5, 0.9])
    assert (mdp.state_names, mdp.batch_shape, mdp.outcome_reward) == (None, (2,), None)
    assert mdp.terminal[0].tolist() == [True, False, True, False]
    assert (mdp.next_state[3, 2].tolist(), mdp.next_state[1, 0, 0], mdp.reward[0, 1, 0]) == ([0, 1], 3, 2)


def test_repeated_rows_are_separate_outcomes(load):
    assert outcomes(load(HEADER + "0,0,0,0.5,0\n0,0,0,0.5,1\n")) == [(0, 0, 0, 0.5, 0), (0, 0, 0, 0.5, 1)]


def test_costs_ends_and_forbidden_actions(load):
    mdp = load("state,action,next_state,probability,cost,done\n0,0,0,0,inf,\n0,1,0,0.5,2,TRUE\n0,1,0,0.5,2,0\n")
    assert (mdp.minimize, mdp.undiscounted, mdp.mask.tolist()) == (True, True, [[False, True]])
    assert mdp.done[0, 1].tolist() == [True, False]


def test_options_settle_what_a_file_leaves_open(load):
    text = HEADER.replace(",", ";") + "-1;Aa;AA;3;1.250\n-1;Aa;aa;1;0\n"
    assert outcomes(load(text, names=True, normalize=True, decimal=","))[0] == ("-1", "Aa", "AA", 0.75, 1250)
    assert load(TABLE.replace("low", "é").encode("utf-16"), encoding="utf-16").state_names[0] == "é"
    assert load(TABLE, dtype=np.float32).dtype == np.float32


def test_one_long_row_widens_no_other(load):
    lines = [f"{state},0,{state},1,0\n{20_000},0,{state},5e-5,1\n" for state in range(20_000)]
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(load(HEADER + "".join(lines)))) < 50 * 20_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n \n", "the file is empty"),
        (HEADER, "line 1: the header has no rows"),
        ("0,0,0,1,0\n", "line 1: no header"),
        ("Title\n" + TABLE.replace("reward", "rewrd"), "line 2: no column reward or cost"),
        ("".join(sorted(NUMBERED.splitlines(True))) + "2,0,2,1,0\n", "line 1: a row of data stands above the header"),
        (TABLE.replace("state,", "state,from,", 1), "line 1: the columns 'state' and 'from' both"),
        (
            "Title\n\n" + TABLE.replace("\nhigh,wait,low,0.5", "\n\n,,,,\nhigh,wait,low,x"),
            "line 9: the probability 'x'",
        ),
        (TABLE.replace("0.75", "0.7"), "line 2: the probabilities of state 'low', action 'wait' sum to 0.95, not 1"),
        (TABLE.replace("0.75", "-0.75"), "line 3: the probability -0.75 is negative"),
        (TABLE.replace(",3", ",nan"), "line 5: the reward is nan"),
        (TABLE.replace(",3", ",inf"), "line 5: the reward is inf; it must be finite, or -inf"),
        (TABLE.replace(",3", ",-inf"), "line 5: every action of state 'high' is forbidden"),
        (TABLE.replace(",3", ","), "line 5: the reward is missing"),
        (TABLE.replace("charge", ""), "line 4: the action is missing"),
        (TABLE.replace("gone", "#N/A"), "line 6: '#N/A' is a spreadsheet's error"),
        (TABLE.replace("gone", "High"), "line 6: the state 'High' differs from 'high' only in letter case"),
        (TABLE.replace("1234.5", "1234,5"), "line 4: the row has 6 cells, and should have 5. A cell with a comma"),
        (HEADER + "0,0,0,1,2,5\n", "line 2: the row has 6 cells"),
        (TABLE.replace("\n", ",\n").replace("1234.5,", '1234.5,"about'), "line 4: a quote is not closed"),
        (TABLE.replace("gone", "é").encode("cp1252"), 'line 6: the text is not UTF-8.*encoding="cp1252"'),
        (SEMICOLONS.replace("1234,5", "1234.5"), "line 4: the reward '1234.5' is not .* whose decimal mark is ','"),
        (HEADER.replace(",", ";") + "0;0;0;1;1.250\n", "line 2: the reward '1.250' may have a decimal mark or"),
        (HEADER + '0,0,0,1,"1,250"\n', "line 2: the reward '1,250' may have a decimal mark or"),
        (NUMBERED + "2,0,-1,1,0\n", "line 7: the next_state -1 is not a whole number"),
        (NUMBERED + "2,0.5,1,1,0\n", "line 7: the action 0.5 is not a whole number"),
        (NUMBERED + "2,0,1O,1,0\n", "line 7: the state '1O' is not a number"),
        (NUMBERED + "2,0,2000000000,1,0\n", "line 7: 2,000,000,001 states times 2 actions is above the limit"),
        (NUMBERED + "2,99999999,1,1,0\n", "line 7: 3 states times 100,000,000 actions is above the limit"),
        (NUMBERED + f"{10**30},0,1,1,0\n", r"line 7: the state 1e\+30 is not a whole number from 0 to"),
    ],
    ids=range(29),
)
def test_a_bad_table_gets_its_line_and_the_cause(load, text, message):
    with pytest.raises(ValueError, match=f"model.csv: {message}"):
        load(text)


def test_a_reward_too_large_for_float32_is_refused(load, float32_default):
    with pytest.raises(ValueError, match="line 2: the reward -1e\\+300 does not fit in float32"):
        load(HEADER + "0,0,0,1,-1e300\n")


NAMES = st.text("aA1.,-='\" \né\u0301e#", max_size=3) | st.sampled_from(["#N/A", "1e3", "state", "\ufeff"])


@settings(max_examples=60)
@given(st.none() | st.lists(NAMES, min_size=4, max_size=4, unique=True), st.booleans(), st.integers(0, 2**32 - 1))
def test_a_saved_table_gives_the_same_model(tmp_path_factory, names, minimize, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / f"saved.{'ct'[seed % 2]}sv"
    terminal = rng.permutation([False, *(rng.random(3) < 0.5)])
    mask = rng.permuted(np.arange(3) <= rng.integers(3, size=(4, 1)), axis=1) & ~terminal[:, None]
    mdp = bj.MDP.sparse(
        rng.integers(3, size=(4, 3, 2)),
        rng.dirichlet([1, 1], (4, 3)),
        rng.normal(size=(4, 3)),
        outcome_reward=rng.normal(size=(4, 3, 2)),
        mask=mask,
        terminal=terminal,
        minimize=minimize,
        state_names=names,
        action_names=names and names[1:],
    )
    bj.save(path, mdp)
    again = bj.load(path)
    assert (again.names, again.reward.shape, again.minimize) == (mdp.names, (4, 3), minimize)
    assert outcomes(again) == outcomes(mdp)


def test_saving_lists_long_rows_and_keeps_names_from_being_formulas(tmp_path):
    mdp = with_a_long_row().replace(action_names=["=1+1", "@jump"])
    bj.save(path := tmp_path / "model.csv", mdp)
    assert path.read_text().startswith(HEADER + '0,"\'=1+1",1,1,8\n0,"\'@jump",0,0.025,40.2\n')
    assert outcomes(bj.load(path)) == outcomes(mdp)
    with pytest.raises(ValueError, match="single model"):
        bj.save(path, bj.stack([mdp, mdp]))
    assert outcomes(bj.load(path)) == outcomes(mdp)


def test_names_of_a_long_table_count_in_order_of_first_use(load):
    """Long enough for several threads. Half of the successors are terminal, and have no row."""
    target = np.random.default_rng(0).integers(140_000, size=70_000)
    mdp = load(HEADER + "".join(f"s{state},go,s{goal},1,0\n" for state, goal in enumerate(target)))
    assert mdp.state_names == tuple(f"s{state}" for state in dict.fromkeys([*range(70_000), *target]))
    assert [mdp.state_names[state] for state in np.ravel(mdp.next_state)[:70_000]] == [f"s{goal}" for goal in target]
