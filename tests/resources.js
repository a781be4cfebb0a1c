// Checks custom resources, as JSON on standard input, against their projects' schemas. test_deploy.py runs it.

import { json } from "node:stream/consumers";

import { ScaledObject } from "@kubernetes-models/keda/keda.sh/v1alpha1/ScaledObject";
import { ServiceMonitor } from "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1/ServiceMonitor";

for (const resource of await json(process.stdin)) new { ScaledObject, ServiceMonitor }[resource.kind](resource).validate();
