"""The tables of docs/guides/deployment.md: `python -m tests.benchmarks.portable [KEYS ...]`."""

import statistics
import sys
import tempfile
import time

import onnxruntime
import torch

import torchmx

BATCHES = (256, 65_536)
ROUNDS = 15


def runners(table, copy, example, folder):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(copy, (example,), dynamic_shapes=shapes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
    package = torch._inductor.aoti_load_package(path)
    torch.onnx.export(program, f=f"{folder}/model.onnx", verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    return [
        table,
        package,
        lambda ids: torch.from_numpy(session.run(None, {"keys": ids.numpy()})[0]),
    ]


def nanoseconds_a_key(run, keys, size):
    """The median over rounds. Every call has new ids, of which one in ten is unknown."""
    times = []
    for _ in range(ROUNDS):
        ids = keys[torch.randint(len(keys), (max(BATCHES),))]
        ids[::10] += 1
        batches, start = ids.split(size), time.thread_time()
        for batch in batches:
            run(batch)
        times.append(time.thread_time() - start)
    return statistics.median(times) / max(BATCHES) * 1e9


def converted(table):
    """The copy, the seconds that it took, and the bytes that it holds."""
    start = time.thread_time()
    copy = torchmx.portable(table)
    return copy, time.thread_time() - start, sum(x.nbytes for x in copy.buffers())


def report(counts):
    """Times are the processor's, on one thread, so that other processes disturb them less."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(
        "| Table | Keys | Conversion | Bytes a key | Batch | torchmx | AOTInductor | onnxruntime |"
    )
    print("| --- " * 8 + "|")
    for count in counts:
        keys = torch.randint(-(2**63), 2**63 - 1, (count,))
        initializer = torchmx.TensorInitializer(keys, torch.arange(count))
        tables = [torchmx.HashTable(initializer, -1)]
        if count == counts[0]:  # The buckets cost the same at any size.
            tables.append(torchmx.VocabularyTable(initializer, 1000))
        for table in tables:
            copy, seconds, held = converted(table)
            about = f"`{table.name}` | {count:,} | {seconds:.2g} s | {held / count:.0f}"
            example = torch.cat([keys[:999], keys[:999] + 1])
            with tempfile.TemporaryDirectory() as folder:
                runs = runners(table, copy, example, folder)
                assert all(torch.equal(run(example), table(example)) for run in runs)
                for size in BATCHES:
                    cells = [f"{nanoseconds_a_key(run, keys, size):,.0f} ns" for run in runs]
                    print(f"| {about} | {size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    report([int(float(x)) for x in sys.argv[1:]] or [10**6, 10**7])
