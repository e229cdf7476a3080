"""`nvidia-smi`: its list and its CSV query."""

import argparse
import sys

import standin_machine as machine

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("-L", "--list-gpus", action="store_true")
parser.add_argument("--query-gpu")
parser.add_argument("--format")
args = parser.parse_args()

if not machine.read("num_gpus"):
    print("No devices were found")
    sys.exit(6)

gpus = [
    {
        "index": index,
        "uuid": f"GPU-{index:08x}-0000-0000-0000-000000000000",
        "name": machine.read("gpu_name"),
        "compute_cap": "9.0" if "H100" in machine.read("gpu_name") else "8.0",
        "driver_version": "590.48.01",
        "memory.total": "81559 MiB",
        "memory.free": "81000 MiB",
        "memory.used": "559 MiB",
    }
    for index in range(machine.read("num_gpus"))
]
if not args.query_gpu:
    for gpu in gpus:
        print("GPU {index}: {name} (UUID: {uuid})".format_map(gpu))
    sys.exit()

fields, style = args.query_gpu.split(","), (args.format or "").split(",")
if "csv" not in style or not set(fields) <= set(gpus[0]):
    print(f'"{args.query_gpu}" is not a valid field to query, or --format is not csv.')
    sys.exit(2)
if "noheader" not in style:
    print(", ".join(fields))
for gpu in gpus:
    row = ", ".join(str(gpu[field]) for field in fields)
    print(row.replace(" MiB", "") if "nounits" in style else row)
