"""infra/aws.yaml, and Ray's AWS provider with ray_cluster.yaml, against moto in this process."""

import json
import os
import re
from fnmatch import fnmatchcase
from types import SimpleNamespace
from unittest.mock import patch

import boto3
import cfnlint.api
import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from cfnlint.decode import cfn_yaml
from moto import mock_aws
from ray.autoscaler._private.aws import utils
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config

from tests.infra.files import ROOT, changed, load

TEMPLATE = "infra/aws.yaml"
CLUSTER = load("ray_cluster.yaml")
REGION = CLUSTER["provider"]["region"]
ADMIN = "203.0.113.7/32"


def lint(text):
    config = cfnlint.api.ManualArgs(regions=[REGION], include_checks=["I"])
    return {match.rule.id: match.message for match in cfnlint.api.lint(text, config=config)}


def test_cfn_lint_accepts_the_template():
    assert lint((ROOT / TEMPLATE).read_text()) == {}


def test_cfn_lint_refuses_an_unknown_action_and_an_unknown_property():
    text = changed(TEMPLATE, "s3:AbortMultipartUpload", "s3:AbortUpload").replace("CidrIp:", "Cidr:")
    assert {"W3037", "E3002"} <= lint(text).keys()


def test_ssh_cannot_be_opened_to_the_world():
    pattern = cfn_yaml.load(str(ROOT / TEMPLATE))["Parameters"]["AdminCidr"]["AllowedPattern"]
    ranges = [ADMIN, "10.1.0.0/16", "0.0.0.0/0", "128.0.0.0/1", "::/0"]
    assert [cidr for cidr in ranges if re.fullmatch(pattern, cidr)] == ranges[:2]


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    """A mock account with the stack deployed."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "HOME": str(tmp_path_factory.mktemp("home")),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_DEFAULT_REGION": REGION,
    }
    with patch.dict(os.environ, variables, clear=True), mock_aws():
        ec2 = boto3.client("ec2")
        parameters = {
            "VpcId": ec2.describe_vpcs()["Vpcs"][0]["VpcId"],
            "ImageId": ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"],
            "AdminCidr": ADMIN,
            "DataBucket": "data",
            "StoreBucket": "store",
        }
        boto3.client("cloudformation").create_stack(
            StackName="cmi",
            TemplateBody=(ROOT / TEMPLATE).read_text(),
            Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        yield SimpleNamespace(ec2=ec2, iam=boto3.client("iam"), image=parameters["ImageId"])
    # Ray keeps its clients, with these keys in them.
    utils.client_cache.cache_clear()
    utils.resource_cache.cache_clear()


@pytest.fixture(scope="module")
def cluster(account):
    """One node of each type, launched and then retired as the autoscaler would, with every call noted."""
    config = AWSNodeProvider.bootstrap_config(prepare_config(load("ray_cluster.yaml")))
    calls, instances = [], {}
    call = BaseClient._make_api_call

    def note(client, operation, arguments):
        calls.append((operation, arguments))
        return call(client, operation, arguments)

    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    with patch.object(BaseClient, "_make_api_call", note):
        for name, kind in config["available_node_types"].items():
            (node,) = provider.create_node(kind["node_config"], {"ray-user-node-type": name}, 1)
            found = account.ec2.describe_instances(InstanceIds=[node])
            instances[name] = found["Reservations"][0]["Instances"][0]
        nodes = provider.non_terminated_nodes({})
        with patch("ray.autoscaler._private.aws.node_provider.TAG_BATCH_DELAY", 0):
            provider.set_node_tags(nodes[0], {"ray-node-status": "up-to-date"})
        provider.terminate_nodes(nodes)
    launches = [arguments for operation, arguments in calls if operation == "RunInstances"]
    return SimpleNamespace(
        instances=instances,
        launches=dict(zip(instances, launches, strict=True)),
        operations={operation for operation, _ in calls},
    )


def role(account, profile):
    (found,) = account.iam.get_instance_profile(InstanceProfileName=profile)["InstanceProfile"]["Roles"]
    return found


def statements(account, profile):
    iam, name = account.iam, role(account, profile)["RoleName"]
    documents = []
    for policy in iam.list_attached_role_policies(RoleName=name)["AttachedPolicies"]:
        version = iam.get_policy_version(PolicyArn=policy["PolicyArn"], VersionId="v1")
        documents.append(version["PolicyVersion"]["Document"])
    return [statement for document in documents for statement in document["Statement"]]


def rights(account, profile, resource):
    """The actions that some statement grants on a resource, conditions aside."""
    return {
        action
        for statement in statements(account, profile)
        if any(fnmatchcase(resource, pattern) for pattern in statement["Resource"])
        for action in statement["Action"]
    }


def test_only_the_administrator_and_the_nodes_reach_a_node(account, cluster):
    (group,) = {found["GroupId"] for node in cluster.instances.values() for found in node["SecurityGroups"]}
    rules = account.ec2.describe_security_groups(GroupIds=[group])["SecurityGroups"][0]["IpPermissions"]
    ranges = [
        (rule.get("FromPort"), rule.get("ToPort"), source.get("CidrIp") or source["CidrIpv6"])
        for rule in rules
        for source in rule["IpRanges"] + rule["Ipv6Ranges"]
    ]
    assert ranges == [(22, 22, ADMIN)]
    assert [pair["GroupId"] for rule in rules for pair in rule["UserIdGroupPairs"]] == [group]
    assert "0.0.0.0/0" not in str(
        [found["IpPermissions"] for found in account.ec2.describe_security_groups()["SecurityGroups"]]
    )


def test_ray_makes_no_role_of_its_own(account, cluster):
    ours = {role(account, profile)["RoleName"] for profile in ("cmi-head", "cmi-worker")}
    assert {found["RoleName"] for found in account.iam.list_roles()["Roles"]} == ours
    profiles = {name: launch["IamInstanceProfile"]["Name"] for name, launch in cluster.launches.items()}
    assert profiles == {"head": "cmi-head", "gpu": "cmi-worker", "gpu_spot": "cmi-worker"}


def test_without_the_stack_ray_stops_instead_of_using_its_defaults(account):
    config = prepare_config(load("ray_cluster.yaml"))
    config["available_node_types"]["gpu"]["node_config"]["LaunchTemplate"] = {"LaunchTemplateName": "absent"}
    with pytest.raises(ClientError, match="InvalidLaunchTemplateName"):
        AWSNodeProvider.bootstrap_config(config)


def test_every_node_has_the_stacks_image_imdsv2_and_an_encrypted_disk(account, cluster):
    for name, launch in cluster.launches.items():
        assert cluster.instances[name]["ImageId"] == account.image
        assert cluster.instances[name]["MetadataOptions"]["HttpTokens"] == "required"
        assert [disk["Ebs"]["Encrypted"] for disk in launch["BlockDeviceMappings"]] == [True]


def test_only_the_spot_type_is_spot(cluster):
    spot = [name for name, node in cluster.instances.items() if node.get("InstanceLifecycle") == "spot"]
    assert spot == ["gpu_spot"]
    assert cluster.launches["gpu_spot"]["InstanceMarketOptions"] == {
        "MarketType": "spot",
        "SpotOptions": {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"},
    }


def test_the_stated_resources_are_those_of_the_instance_types(account):
    for kind in CLUSTER["available_node_types"].values():
        types = account.ec2.describe_instance_types(InstanceTypes=[kind["node_config"]["InstanceType"]])
        (info,) = types["InstanceTypes"]
        gpus = sum(gpu["Count"] for gpu in info.get("GpuInfo", {}).get("Gpus", []))
        assert kind["resources"] == {"CPU": info["VCpuInfo"]["DefaultVCpus"], "GPU": gpus}


def test_the_head_may_do_what_the_provider_does_and_no_more(account, cluster):
    granted = rights(account, "cmi-head", f"arn:aws:ec2:{REGION}:123456789012:instance/i-0")
    assert granted == {f"ec2:{operation}" for operation in cluster.operations}


def test_the_head_may_launch_with_what_the_provider_names(account, cluster):
    prefix = f"arn:aws:ec2:{REGION}:123456789012"
    (template,) = account.ec2.describe_launch_templates()["LaunchTemplates"]
    launch = cluster.launches["gpu_spot"]
    for resource in (
        f"arn:aws:ec2:{REGION}::image/{launch['ImageId']}",
        f"{prefix}:launch-template/{template['LaunchTemplateId']}",
        f"{prefix}:security-group/{launch['SecurityGroupIds'][0]}",
        f"{prefix}:key-pair/{launch['KeyName']}",
        f"{prefix}:subnet/{launch['SubnetId']}",
    ):
        assert "ec2:RunInstances" in rights(account, "cmi-head", resource), resource
    assert "iam:PassRole" in rights(account, "cmi-head", role(account, "cmi-worker")["Arn"])
    assert "iam:PassRole" not in rights(account, "cmi-head", role(account, "cmi-head")["Arn"])


def test_the_head_can_change_only_instances_with_the_tag_that_ray_sets(account, cluster):
    tags = {tag["Key"]: tag["Value"] for tag in cluster.instances["gpu"]["Tags"]}
    name = tags["ray-cluster-name"]
    conditions = {
        statement["Sid"]: statement.get("Condition", {}).get("StringEquals")
        for statement in statements(account, "cmi-head")
        if ":instance/" in json.dumps(statement["Resource"])
    }
    assert conditions == {
        "LaunchIntoTheCluster": {
            "aws:RequestTag/ray-cluster-name": name,
            "ec2:MetadataHttpTokens": "required",
        },
        "TagAtLaunch": {"ec2:CreateAction": "RunInstances"},
        "ManageTheCluster": {"aws:ResourceTag/ray-cluster-name": name},
    }


@pytest.mark.parametrize("profile", ["cmi-head", "cmi-worker"])
def test_nodes_read_the_data_use_the_store_and_reach_no_other_bucket(account, profile):
    def on(path):
        found = rights(account, profile, f"arn:aws:s3:::{path}")
        return {action.removeprefix("s3:") for action in found if not action.startswith("ec2:Describe")}

    assert on("data") == {"ListBucket"}
    assert on("data/a.png") == {"GetObject"}
    assert on("store") == {"ListBucket", "ListBucketMultipartUploads"}
    assert on("store/a.tar") == {"GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload"}
    assert on("other") == on("store2/a.tar") == set()


def test_roles_get_rights_only_from_the_policies_checked_here():
    # From the template, because moto's CloudFormation ignores a role's ManagedPolicyArns.
    resources = cfn_yaml.load(str(ROOT / TEMPLATE))["Resources"].values()
    roles = [each["Properties"] for each in resources if each["Type"] == "AWS::IAM::Role"]
    assert [list(properties) for properties in roles] == [["AssumeRolePolicyDocument"]] * 2
    assert not {each["Type"] for each in resources} & {"AWS::IAM::Policy", "AWS::IAM::RolePolicy"}


def test_workers_have_no_rights_outside_s3(account):
    actions = [action for statement in statements(account, "cmi-worker") for action in statement["Action"]]
    assert {action.split(":")[0] for action in actions} == {"s3"}


def test_the_store_is_private_and_drops_abandoned_uploads():
    # From the template, because moto's CloudFormation ignores these properties of a bucket.
    store = cfn_yaml.load(str(ROOT / TEMPLATE))["Resources"]["Store"]["Properties"]
    assert list(store["PublicAccessBlockConfiguration"].values()) == [True] * 4
    (rule,) = store["LifecycleConfiguration"]["Rules"]
    assert rule["Status"] == "Enabled"
    assert rule.keys() == {"Id", "Status", "AbortIncompleteMultipartUpload"}
