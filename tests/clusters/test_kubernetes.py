"""`init kubernetes`, on a real API server. It has no kubelet, so the test plays the pods' endings."""

import json

from tests.support.waiting import wait_for


def test_a_restricted_namespace_takes_the_manifests_and_the_job_follows_exit_statuses(
    start_cluster, project_on
):
    on_a_volume, in_a_bucket, for_a_pool = project_on(None), project_on(None), project_on(None)
    on_a_volume.setup(1, name="007")
    in_a_bucket.setup(0, name="Remote Job", input="s3://bucket/in/*.txt", output="s3://bucket/out")

    with start_cluster("kube-api.sh", "micromamba", "openssl") as cluster:

        def kubectl(*words):
            return cluster.do("exec", "kubectl", *words)

        def pods(job, count):
            def enough():
                names = kubectl("get", "pods", f"--selector=job-name={job}", "--output=name").split()
                return names if len(names) == count else None

            return wait_for(enough, f"{count} pods")

        def end(pod, code):
            container = {"name": "shardfleet", "state": {"terminated": {"exitCode": code}}}
            status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}
            kubectl(
                "patch", pod, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
            )

        kubectl(
            "label",
            "namespace",
            "default",
            *(f"pod-security.kubernetes.io/{how}=restricted" for how in ("enforce", "warn")),
        )
        for project in (on_a_volume, in_a_bucket):
            project.cli("init", "kubernetes")
            kubectl("apply", "--warnings-as-errors", "-f", project.folder / "kubernetes")
        for_a_pool.cli("init", "kubernetes", "--pool", "gpus")
        for name in ("secret", "pool"):  # this cluster has no KEDA
            kubectl("apply", "--warnings-as-errors", "-f", for_a_pool.folder / f"kubernetes/{name}.yaml")
        wait_for(
            lambda: kubectl("get", "pods", "--output=name").count("shardfleet-gpus") == 2, "the pool's pods"
        )
        assert "def f(shard)" in kubectl("get", "configmap", "remote-job", "--output=json")

        unfit = pods("007", 3)[0]
        kubectl("patch", "job", "007", "-p", '{"spec": {"parallelism": 4, "backoffLimit": 0}}')
        pods("007", 4)
        end(unfit, 6)
        for pod in set(pods("007", 5)) - {unfit}:  # one more has taken its place
            end(pod, 0)
        end(pods("remote-job", 3)[0], 4)
        kubectl("wait", "--for=condition=Complete", "job/007")
        kubectl("wait", "--for=condition=FailureTarget", "job/remote-job")
