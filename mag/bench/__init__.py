"""The workloads that `mag bench` and the workbench run. Importing this does not import torch.

workload = WORKLOADS["speed"]
parameters = workload.parse({"depth": "512,4096"})
benchmark = Benchmark(workload, parameters, Local(engine))  # or Remote(url)
run = benchmark.run()  # other threads may read `progress` and `rows`, and call `cancel`
print(to_markdown([run, *history()]))
"""

from mag.bench.benchmark import Benchmark
from mag.bench.report import cell, export, to_json, to_markdown
from mag.bench.results import ResultColumn, Row, Run, RunSetup, history
from mag.bench.targets import Local, Remote, Target
from mag.bench.watch import BenchProgress
from mag.bench.workloads import WORKLOADS, Parameter, Parameters, Workload, find

__all__ = [
    "WORKLOADS",
    "BenchProgress",
    "Benchmark",
    "Local",
    "Parameter",
    "Parameters",
    "Remote",
    "ResultColumn",
    "Row",
    "Run",
    "RunSetup",
    "Target",
    "Workload",
    "cell",
    "export",
    "find",
    "history",
    "to_json",
    "to_markdown",
]
