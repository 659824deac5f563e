//! Tests of the providers against a real Kubernetes API server, and moto (an EC2 emulator).

use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use crate::containers::{Container, base_image};
use crate::deployed::*;
use crate::fleet::*;

const POLICY: &str = "planner.enabled = false\nrenting.idle_release = '1s'\ntiming.heartbeat = '400ms'";

fn shell(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euc", script]);
    command
}

pub fn works(script: &str) -> Option<String> {
    Some(shell(script).output().unwrap())
        .filter(|output| output.status.success())
        .map(|output| text(&output.stdout).trim().into())
}

/// Returns the topology of a region that listens on Docker's bridge address, so that containers can
/// reach it.
pub fn reachable_region() -> String {
    format!("{TOKYO}host = '{}'\n", bash("ip -4 -brief address show docker0 | grep -o '[0-9.]*/' | tr -d /"))
}

pub fn await_no_leases(fleet: &Fleet) {
    eventually("the leases to end", || {
        fleet.cluster(0)["leases"].as_array().unwrap().is_empty().then_some(())
    });
}

#[test]
#[ignore = "SKIPPED: needs kube-apiserver, etcd and Docker; run `make test-full`"]
fn a_pod_is_made_with_the_manifests_rights_joins_runs_a_job_and_is_deleted() {
    let port = free_ports();
    let image = base_image();
    let provider = format!(
        "cpus_per_node = 8\n[region.cluster.provider]\nkind = 'kubernetes'\nimage = 'sunward:test'\nserver = 'https://127.0.0.1:{port}'\n\
         credentials = 'kubernetes'\npod.nodeSelector.pool = 'gpu'\nlabels.queue = 'research'\n\
         container.env = [{{ name = 'SUNWARD_EMULATE', value = 'true' }}, {{ name = 'TOKEN', valueFrom.secretKeyRef = {{ name = 'a', key = 'b' }} }}]"
    );
    let mut fleet = Deployed::init(&format!("{}{SPOT}{provider}", reachable_region()), POLICY);
    let home = fleet.path("").display().to_string();
    let etcd = format!("http://127.0.0.1:{}", port + 1);
    let peer = format!("http://127.0.0.1:{}", port + 2);
    fleet.write("tokens.csv", "root,admin,1,system:masters");
    fleet.spawn("etcd", &mut shell(&format!("exec etcd --data-dir {home}/etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peer}")));
    fleet.spawn("kube", &mut shell(&format!(
        "cd {home}; openssl genrsa -out accounts.key 2048; exec kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --secure-port {port} \
         --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir kube --token-auth-file tokens.csv --authorization-mode RBAC \
         --service-account-issuer https://test --service-account-key-file accounts.key --service-account-signing-key-file accounts.key"
    )));
    let kubectl = format!(
        "kubectl --server https://127.0.0.1:{port} --certificate-authority {home}/kube/apiserver.crt --token root --cache-dir {home}/cache -n sunward"
    );
    eventually("the API server", || works(&format!("{kubectl} get --raw /readyz")));
    // Create the namespace's default service account. In a full cluster a controller does that, but
    // here only the API server runs.
    bash(&format!(
        "{kubectl} apply -f {}/deploy/kubernetes/region.yaml; {kubectl} create serviceaccount default; cd {home}; mkdir fleet/sites/tokyo/kubernetes
        {kubectl} create token sunward-region > fleet/sites/tokyo/kubernetes/token; cp kube/apiserver.crt fleet/sites/tokyo/kubernetes/ca.crt
        {kubectl} run stranger --image none --labels sunward/cluster=spot,sunward/node=spot-9,sunward/fleet=another",
        repository().display()
    ));
    fleet.start_all();
    let id = fleet
        .submit("--resumable --gpus 2", "echo $(id -u) $CUDA_VISIBLE_DEVICES $CUDA_HOME $AWS_SECRET_ACCESS_KEY $TOKEN $SUNWARD_EMULATE; ! cat /etc/sunward/agent.json");
    let await_pod = |node| {
        eventually("a pod", || {
            json(&bash(&format!("{kubectl} get pods -l sunward/node={node} -o json")))["items"]
                .get(0)
                .cloned()
        })
    };

    let evicted = await_pod("spot-1")["metadata"]["name"].clone();
    bash(&format!(
        r#"{kubectl} patch pod {evicted} --subresource status -p '{{"status": {{"phase": "Failed"}}}}'"#
    ));
    let whole = await_pod("spot-2");
    let (metadata, pod) = (&whole["metadata"], &whole["spec"]);
    let container = &pod["containers"][0];
    let secret = &pod["volumes"][0]["secret"];
    let owner = format!(
        "{kubectl} get secret {} -o 'jsonpath={{.metadata.ownerReferences[0].uid}}'",
        secret["secretName"]
    );
    assert_eq!(metadata["uid"], eventually("the Secret", || works(&owner)));
    bash(&format!(
        "cd {home}; mkdir mounted; {kubectl} get secret {} -o 'jsonpath={{.data.agent\\.json}}' | base64 -d > mounted/agent.json; chmod {:o} mounted/agent.json",
        secret["secretName"],
        secret["defaultMode"].as_u64().unwrap()
    ));
    let words: Vec<_> = container["command"].as_array().unwrap().iter().map(ToString::to_string).collect();
    let variable = &container["env"][0];
    let mount = &container["volumeMounts"][0]["mountPath"];
    let _node = Container::start(&format!(
        "-v {home}/mounted:{mount}:ro -e {}={} -e CUDA_HOME=/cuda -e AWS_SECRET_ACCESS_KEY=x -e TOKEN=x {image} {}",
        variable["name"],
        variable["value"],
        words.join(" ")
    ));

    assert_eq!(fleet.wait(&id), 0);
    assert!(fleet.logs(&id).contains(" 0,1 /cuda\n"), "{}", fleet.logs(&id));
    assert!(!fleet.logs(&id).starts_with("0 "), "{}", fleet.logs(&id));
    assert_eq!(
        (&container["resources"]["limits"], &pod["nodeSelector"]["pool"]),
        (&json(r#"{"cpu": "8", "nvidia.com/gpu": "2"}"#), &"gpu".into())
    );
    assert_eq!(metadata["labels"]["queue"], "research");
    assert_eq!(metadata["annotations"]["karpenter.sh/do-not-disrupt"], "true");
    assert_eq!(
        (&pod["tolerations"][0]["key"], &pod["terminationGracePeriodSeconds"]),
        (&"nvidia.com/gpu".into(), &300.into())
    );
    await_no_leases(&fleet);
    assert_eq!(bash(&format!("{kubectl} get pods -o name")), "pod/stranger");
}

#[test]
#[ignore = "SKIPPED: needs moto, the AWS CLI and Docker; run `make test-full`"]
fn an_instance_is_made_joins_by_its_user_data_runs_a_job_and_is_terminated() {
    let port = free_ports();
    let image = base_image();
    let provider = "[region.cluster.provider]\nkind = 'command'\ndelete = 'providers/ec2.sh delete'\nlist = 'providers/ec2.sh list'\n\
        create = 'providers/ec2.sh create --image-id ami-12c6146b --instance-type p5.48xlarge'\nenv.SETUP = 'export SUNWARD_EMULATE=true'";
    let mut fleet = Deployed::init(&format!("{}{SPOT}{provider}", reachable_region()), POLICY);
    let variables = format!(
        "export AWS_ENDPOINT_URL=http://127.0.0.1:{port}\nexport AWS_ACCESS_KEY_ID=test\nexport AWS_SECRET_ACCESS_KEY=test\n\
         export AWS_DEFAULT_REGION=us-east-1\nexport AWS_EC2_METADATA_DISABLED=true\n"
    );
    fleet.write("fleet/sites/tokyo/environment", &variables);
    fleet.spawn("moto", &mut shell(&format!("exec moto_server -H 127.0.0.1 -p {port}")));
    let ec2 = format!("{variables} aws ec2 --output text");
    let stranger = eventually("moto", || {
        works(&format!("{ec2} run-instances --image-id ami-12c6146b --query 'Instances[0].InstanceId'"))
    });
    fleet.start_all();
    let id = fleet.submit("--resumable", "ip rule show");

    let find = format!(
        "{ec2} describe-instances --filters Name=tag:sunward-node,Values=spot-1 --query 'Reservations[].Instances[].InstanceId'"
    );
    let instance = eventually("an instance", || works(&find).filter(|id| !id.is_empty()));
    let script = fleet.path("user-data").display().to_string();
    bash(&format!(
        "{ec2} describe-instance-attribute --instance-id {instance} --attribute userData --query UserData.Value | base64 -d > {script}; chmod 700 {script}"
    ));
    let _node = Container::start(&format!(
        "--cap-add NET_ADMIN -v {script}:/user-data:ro {image} sh -c 'useradd --uid 444 ec2-instance-connect; exec /user-data'"
    ));

    assert_eq!(fleet.wait(&id), 0);
    let rules = fleet.logs(&id);
    let rules: Vec<_> =
        rules.lines().filter_map(|rule| rule.split_once("to 169.254.169.254 uidrange ")).collect();
    assert_eq!(
        rules.iter().map(|(_, rule)| rule.trim()).collect::<Vec<_>>(),
        ["444-444 lookup main", "1-4294967294 prohibit"]
    );
    assert_eq!(bash(&format!("{ec2} describe-instances --instance-ids {instance} --query 'Reservations[].Instances[].ClientToken'")).len(), 64);
    await_no_leases(&fleet);
    let describe = |id| {
        bash(&format!(
            "{ec2} describe-instances --instance-ids {id} --query 'Reservations[].Instances[].[State.Name,InstanceLifecycle]'"
        ))
    };
    assert_eq!([describe(instance), describe(stranger)], ["terminated\tspot", "running\tNone"]);
}

/// Runs `ec2.sh` with the real AWS CLI against `endpoint`.
fn ec2_script(endpoint: &str, arguments: &str) -> std::process::Output {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/providers/ec2.sh");
    let variables = format!(
        "AWS_ENDPOINT_URL={endpoint} AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_MAX_ATTEMPTS=1 \
         AWS_DEFAULT_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true \
         SUNWARD_FLEET=f SUNWARD_CLUSTER=spot SUNWARD_NODE=spot-1 SUNWARD_PURCHASE=spot"
    );
    shell(&format!("{variables} timeout 60 bash {script} {arguments} </dev/null")).output().unwrap()
}

/// Starts a server that answers every request with one of EC2's errors, and returns its URL. Moto has no
/// stock and no quotas.
fn ec2_that_answers(status: u16, code: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let body = format!(
            "<Response><Errors><Error><Code>{code}</Code><Message>No.</Message></Error></Errors></Response>"
        );
        write!(stream, "HTTP/1.1 {status} No\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        _ = std::io::copy(&mut stream, &mut std::io::sink());
    });
    url
}

#[test]
#[ignore = "SKIPPED: needs moto and the AWS CLI; run `make test-full`"]
fn the_ec2_script_tells_a_sold_out_zone_from_a_quota_and_a_fault_and_quotes_a_price() {
    for (status, code, exit_code) in
        [(500, "InsufficientInstanceCapacity", 75), (400, "VcpuLimitExceeded", 77), (401, "AuthFailure", 1)]
    {
        let output = ec2_script(&ec2_that_answers(status, code), "create --image-id ami-12c6146b");
        assert_eq!(output.status.code(), Some(exit_code), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(code), "{output:?}");
    }

    let port = free_ports();
    let mut fleet = Deployed::init(TOKYO, POLICY);
    fleet.spawn("moto", &mut shell(&format!("exec moto_server -H 127.0.0.1 -p {port}")));
    let price = eventually("a price", || {
        let output = ec2_script(&format!("http://127.0.0.1:{port}"), "price p5.48xlarge us-east-1a");
        String::from_utf8_lossy(&output.stdout).trim().parse::<f64>().ok()
    });
    assert!(price > 0.0);
}

#[test]
#[ignore = "SKIPPED: needs the AWS CLI; run `make test-full`"]
fn the_ec2_script_says_why_an_instance_ended_as_it_started() {
    let endpoint = crate::http::serve(|_, request| {
        let instance = "<instancesSet><item><instanceId>i-1</instanceId><stateReason>\
            <message>Client.InternalError: the KMS key is disabled</message></stateReason></item></instancesSet>";
        let content = match (request.contains("Action=RunInstances"), request.contains("terminated")) {
            (true, _) => instance.into(),
            (_, true) => format!("<reservationSet><item>{instance}</item></reservationSet>"),
            _ => "<reservationSet/>".into(),
        };
        (200, format!("<Response>{content}</Response>"))
    });

    let output = ec2_script(&endpoint, "create --image-id ami-12c6146b");

    assert_eq!(output.status.code(), Some(1));
    assert!(
        text(&output.stderr).contains("i-1 was terminated as it started: Client.InternalError: the KMS key")
    );
}
