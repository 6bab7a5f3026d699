"""The JSON Schema of every result: python -m untrojan.results.schema"""

import json
from typing import Any

from pydantic import TypeAdapter

from untrojan.results.base import Failure
from untrojan.results.evaluation import EvaluateResult, PlantResult
from untrojan.results.explanation import ExplainResult
from untrojan.results.repair import RepairResult
from untrojan.results.scan import ModesResult, ScanResult
from untrojan.results.trace import TraceResult

type AnyResult = (
    ScanResult | ExplainResult | TraceResult | RepairResult | EvaluateResult | PlantResult | ModesResult | Failure
)


def result_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | TypeAdapter(AnyResult).json_schema(
        mode="serialization"
    )


if __name__ == "__main__":
    print(json.dumps(result_schema(), indent=2))
