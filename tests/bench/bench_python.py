"""Python hand-offs beside iceoryx2 and multiprocessing, and the map beside TensorFlow's."""

from harness import HERE, Figures, Ratio, Table, broker, interleave, python, sample

# By default glibc maps and unmaps every 1 MiB buffer, which makes pickling several times slower.
KEEP_MEMORY = ["env", f"MALLOC_MMAP_THRESHOLD_={32 << 20}", f"MALLOC_TRIM_THRESHOLD_={256 << 20}"]


def measure(quick: bool) -> list[Table]:
    def compare(*names: str) -> dict[str, Figures]:
        program = [*KEEP_MEMORY, python("peers"), HERE / "python_trial.py"]
        contenders = {name: sample(*program, name, 10 if quick else 300) for name in names}
        return interleave(contenders, rounds=1 if quick else 7)

    with broker():
        handoffs = compare("multiprocessing", "iceoryx2", "queue", "queue_copy")
        maps = compare("tensorflow_map", "map")
    handoff_ratios = [
        Ratio("Python hand-off against iceoryx2", "queue", "iceoryx2"),
        Ratio("Python hand-off against multiprocessing", "queue", "multiprocessing"),
        Ratio("Python copying put against multiprocessing", "queue_copy", "multiprocessing"),
    ]
    map_ratio = Ratio("Python map against TensorFlow's", "map", "tensorflow_map")
    return [
        Table("Python hand-off of 1 MiB, one way", handoffs, handoff_ratios),
        Table("Python map put and get", maps, [map_ratio]),
    ]
