"""Each program must get the verdict of the PTX ISA's chapter "Memory Consistency Model"."""

import pytest

from tests.virtual_node.check.machine import Finding, Rules

from .litmus import Launch, blocks, explore, gpus, one_block, run, wait

ISA = Rules(stale_percent=50, boundaries_fence=False, stores_ordered=False)

WRITE, READ = "st.u32 [x], 1;", "ld.u32 a, [x];"


def send(store, before=""):
    return f"{WRITE} {before} {store}.u32 [y], 1;"


def receive(load, after=""):
    return f"{wait(load)} {after} {READ}"


RELEASE, ACQUIRE = send("st.release.sys"), receive("ld.acquire.sys")
RELAY = f"{wait('ld.acquire.sys')} st.release.sys.u32 [z], 1;"
UNTIL_TWO = f"{{ SPIN: ld.acquire.sys.u32 c, [y]; setp.ne.u32 p, c, 2; @p bra SPIN; }} {READ}"

# The last thread reads the message, and must get it.
ORDERED = {
    "release and acquire": gpus(RELEASE, ACQUIRE),
    "two fences": gpus(
        send("st.relaxed.sys", "fence.acq_rel.sys;"), receive("ld.relaxed.sys", "fence.acq_rel.sys;")
    ),
    "one-way fences": gpus(
        send("st.relaxed.sys", "fence.release.sys;"), receive("ld.relaxed.sys", "fence.acquire.sys;")
    ),
    "membar and volatile": gpus(send("st.volatile", "membar.sys;"), receive("ld.volatile", "membar.sys;")),
    "release, then a relaxed store to the flag": gpus(f"{RELEASE} st.relaxed.sys.u32 [y], 2;", UNTIL_TWO),
    "release continued by an atomic": gpus(
        RELEASE, f"{wait('ld.relaxed.sys')} red.relaxed.sys.add.u32 [y], 1;", UNTIL_TWO
    ),
    "GPU scope within a GPU": blocks(send("st.release.gpu"), receive("ld.acquire.gpu")),
    "block scope within a block": one_block(send("st.release.cta"), receive("ld.acquire.cta")),
    "through a third GPU": gpus(RELEASE, RELAY, f"{wait('ld.acquire.sys', 'z')} {READ}"),
    "bar.sync": one_block(f"{WRITE} SYNC", f"SYNC {READ}"),
    "bar.warp.sync": one_block(f"{WRITE} bar.warp.sync 3;", f"bar.warp.sync 3; {READ}"),
    "bar.sync on both sides of one thread's flag": one_block(
        f"{WRITE} SYNC", "SYNC st.release.sys.u32 [y], 1;"
    )
    + one_block(f"{wait('ld.acquire.sys')} SYNC", f"SYNC {READ}", gpu=1),
    "stream order": blocks(WRITE) + blocks(READ),
    "a weak read of an observed write": gpus(
        "st.relaxed.sys.u32 [x], 1;", f"{wait('ld.relaxed.sys', 'x')} {READ}"
    ),
}

RACY = {
    "no ordering": gpus(send("st.relaxed.sys"), receive("ld.relaxed.sys")),
    "release alone": gpus(RELEASE, receive("ld.relaxed.sys")),
    "acquire alone": gpus(send("st.relaxed.sys"), ACQUIRE),
    "a weak flag": gpus(send("st", "fence.sc.sys;"), ACQUIRE),
    "a fence after the flag": gpus(f"{send('st.relaxed.sys')} fence.sc.sys;", ACQUIRE),
    "a fence before the poll": gpus(RELEASE, f"fence.sc.sys; {receive('ld.relaxed.sys')}"),
    "a write after the release": gpus(f"st.release.sys.u32 [y], 1; {WRITE}", ACQUIRE),
    "an acquire fence for a release": gpus(send("st.relaxed.sys", "fence.acquire.sys;"), ACQUIRE),
    "a release on another location": gpus(send("st.relaxed.sys", "st.release.sys.u32 [z], 1;"), ACQUIRE),
    "GPU scope across GPUs": gpus(send("st.release.gpu"), receive("ld.acquire.gpu")),
    "the releasing fence's scope too narrow": gpus(send("st.relaxed.sys", "fence.acq_rel.gpu;"), ACQUIRE),
    "the acquiring fence's scope too narrow": gpus(RELEASE, receive("ld.relaxed.sys", "fence.acq_rel.gpu;")),
    "block scope across blocks": blocks(send("st.release.cta"), receive("ld.acquire.cta")),
    "a relaxed relay": gpus(
        RELEASE, RELAY.replace("acquire", "relaxed"), f"{wait('ld.acquire.sys', 'z')} {READ}"
    ),
    "one lane's release without bar.sync": one_block(WRITE, "st.release.sys.u32 [y], 1;")
    + one_block(ACQUIRE, gpu=1),
    "one lane's acquire after bar.sync": gpus(RELEASE)
    + one_block(f"SYNC {wait('ld.acquire.sys')}", f"SYNC {READ}", gpu=1),
    "a write after an unordered read": gpus(
        f"{READ} st.relaxed.sys.u32 [y], 1;", f"{wait('ld.acquire.sys')} {WRITE}"
    ),
    "strong accesses of different widths": gpus("st.relaxed.sys.u64 [x], 1;", "ld.relaxed.sys.u32 a, [x];"),
    "shared memory without bar.sync": one_block("st.shared.u32 [scratch], 1;", "st.shared.u32 [scratch], 2;"),
}


def store_buffering(fence):
    return gpus(
        *(
            f"st.relaxed.sys.u32 [{own}], 1; {fence} ld.relaxed.sys.u32 a, [{other}];"
            for own, other in ("xy", "yx")
        )
    )


def strong_message(store, load):
    return gpus(
        f"st.relaxed.sys.u32 [x], 1; {store}.u32 [y], 1;", f"{load}.u32 a, [y]; ld.relaxed.sys.u32 b, [x];"
    )


# Race-free programs, an outcome (`a` and `b` of each thread), and whether the model allows it.
OUTCOMES = {
    "a relaxed flag overtakes its data": (
        strong_message("st.relaxed.sys", "ld.relaxed.sys"),
        (0, 0, 1, 0),
        True,
    ),
    "a released flag does not": (strong_message("st.release.sys", "ld.acquire.sys"), (0, 0, 1, 0), False),
    "store buffering with fence.acq_rel": (store_buffering("fence.acq_rel.sys;"), (0, 0, 0, 0), True),
    "store buffering with fence.sc": (store_buffering("fence.sc.sys;"), (0, 0, 0, 0), False),
    "store buffering with too narrow a fence.sc": (store_buffering("fence.sc.gpu;"), (0, 0, 0, 0), True),
    "reads of one location go backwards": (
        gpus("st.relaxed.sys.u32 [x], 1;", "ld.relaxed.sys.u32 a, [x]; ld.relaxed.sys.u32 b, [x];"),
        (0, 0, 1, 0),
        False,
    ),
    "a torn vector": (
        gpus("st.relaxed.sys.v2.u32 [x], {1, 1};", "ld.relaxed.sys.v2.u32 {a, b}, [x];"),
        (0, 0, 0, 1),
        True,
    ),
    "a torn 64-bit word": (
        gpus("st.relaxed.sys.u64 [x], 0x100000001;", "ld.relaxed.sys.u64 wide, [x]; mov.b64 {a, b}, wide;"),
        (0, 0, 0, 1),
        False,
    ),
    "two atomics read the same value": (
        gpus(*["atom.relaxed.sys.add.u32 a, [x], 1;"] * 2),
        (0, 0, 0, 0),
        False,
    ),
}

OTHER_FINDINGS = {
    "unwritten read": gpus("ld.u32 a, [x+48];"),
    "deadlock": gpus(f"{wait('ld.acquire.sys')} st.release.sys.u32 [z], 1;", wait("ld.acquire.sys", "z")),
    "divergent barrier": one_block("SYNC", ""),
    "bad access": gpus("ld.u32 a, [x+64];"),
    "early access": [Launch(0, (f"{READ} griddepcontrol.wait;",), dependent=True)],
    "trap": gpus("trap;"),
}


@pytest.mark.parametrize("name", ORDERED)
def test_ordered(name):
    kinds, outcomes = explore(ORDERED[name], ISA)
    assert not kinds
    assert {outcome[-2] for outcome in outcomes} == {1}


@pytest.mark.parametrize("name", RACY)
def test_race_is_found_in_every_schedule(name):
    assert explore(RACY[name], ISA) == ({"race"}, set())


def test_a_plain_store_does_not_continue_a_release():
    """Only a reader that happened to poll the released value itself is ordered."""
    overwrite = f"{wait('ld.relaxed.sys')} st.relaxed.sys.u32 [y], 2;"
    assert explore(gpus(RELEASE, overwrite, UNTIL_TWO), ISA)[0] == {"race"}


@pytest.mark.parametrize("name", OUTCOMES)
def test_outcome(name):
    launches, outcome, allowed = OUTCOMES[name]
    kinds, outcomes = explore(launches, ISA)
    assert not kinds and len(outcomes) > 1
    assert (outcome in outcomes) == allowed


@pytest.mark.parametrize("kind", OTHER_FINDINGS)
def test_other_finding(kind):
    assert explore(OTHER_FINDINGS[kind], ISA) == ({kind}, set())


def test_inbox_reuse_rests_on_kernel_boundaries():
    """The push protocol in small: restore the marker, signal in the next kernel, get new data one later."""
    receiver = [Launch(0, ("st.relaxed.sys.u32 [x], -1;",)), Launch(0, ("st.relaxed.sys.u32 [y], 1;",))]
    sender = [Launch(1, (wait("ld.relaxed.sys"),)), Launch(1, ("st.relaxed.sys.u32 [x], 7;",))]
    assert explore(receiver + sender, Rules())[0] == set()
    assert explore(receiver + sender, Rules(boundaries_fence=False)) == ({"unordered stores"}, set())


def test_a_seed_replays_and_a_race_names_both_sides():
    def report(seed):
        with pytest.raises(Finding) as caught:
            run(gpus(WRITE, READ), seed, ISA)
        return str(caught.value)

    reports = [report(seed) for seed in range(20)]
    assert reports == [report(seed) for seed in range(20)]
    assert len(set(reports)) == 2  # either may come first
    for words in (
        "race: byte 0 of memory",
        "GPU 0, block 0, thread 0: st.u32 at",
        "GPU 1, block 0, thread 0: ld.u32 at",
    ):
        assert words in reports[0]
