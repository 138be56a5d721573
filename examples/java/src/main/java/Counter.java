import agentreach.v1.*;
import agentreach.v1.Error;
import com.google.gson.*;
import io.grpc.*;
import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import io.grpc.stub.StreamObserver;
import java.net.InetSocketAddress;
import java.util.concurrent.*;
import java.util.function.Consumer;

/** An agent whose skill counts to a number, and may then call another skill. */
public class Counter extends AgentServiceGrpc.AgentServiceImplBase {
  static final String AGENT_ID = Mesh.discover().getCaller().getSubject();

  record Input(int to, String then) {}

  @Override
  public void execute(ExecuteRequest request, StreamObserver<ExecuteResponse> stream) {
    Consumer<Report.Builder> send = report -> stream.onNext(ExecuteResponse.newBuilder().setReport(report).build());
    try {
      send.accept(count(request.getDispatch(), send));
    } catch (InterruptedException | RuntimeException error) {
      if (Context.current().isCancelled()) return;
      send.accept(failure(error instanceof JsonParseException ? "INVALID_INPUT" : "SKILL_ERROR", error.toString()));
    }
    stream.onCompleted();
  }

  static Report.Builder count(Dispatch dispatch, Consumer<Report.Builder> send) throws InterruptedException {
    if (!Mesh.sent(AGENT_ID, dispatch)) return Report.newBuilder().setRefusal(Refusal.REFUSAL_UNAVAILABLE);
    var input = new Gson().fromJson(dispatch.getPayloadJson(), Input.class);
    if (input == null || input.to < 1) {
      return failure("INVALID_INPUT", "expected {\"to\": a number from 1, \"then\": an optional skill}");
    }
    for (long n = Long.parseLong("0" + dispatch.getCheckpointJson()) + 1; n <= input.to; n++) {
      Thread.sleep(100);
      // The task was cancelled, or has timed out.
      if (Context.current().isCancelled()) throw new InterruptedException();
      send.accept(Report.newBuilder().setCheckpointJson("" + n));
      var progress = Progress.newBuilder().setFraction((double) n / input.to).setMessage("" + n);
      send.accept(Report.newBuilder().setProgress(progress));
    }
    var output = new JsonObject();
    output.addProperty("counted", input.to);
    output.addProperty("by", AGENT_ID);
    if (input.then != null) {
      var child = call(input.then, "{\"to\":" + input.to + "}", dispatch);
      if (child.hasError()) return failure(child.getError().getReason(), child.getError().getMessage());
      output.add("then", JsonParser.parseString(child.getOutputJson()));
    }
    return Report.newBuilder().setOutputJson(output.toString());
  }

  static Report.Builder failure(String reason, String message) {
    return Report.newBuilder().setError(Error.newBuilder().setReason(reason).setMessage(message));
  }

  static Task call(String skill, String payload, Dispatch parent) {
    var request = SubmitRequest.newBuilder().setSkill(skill).setPayloadJson(payload);
    var task = Mesh.executor().submit(request.setParentToken(parent.getDispatchToken()).build()).getTask();
    var poll = GetTaskRequest.newBuilder().setTaskId(task.getTaskId()).setWaitMs(30_000).build();
    while (task.getEndedAtMs() == 0) task = Mesh.executor().getTask(poll).getTask();
    return task;
  }

  static RegisterResponse register(Agent.Builder agent) {
    return Mesh.registry().register(RegisterRequest.newBuilder().setAgent(agent).build());
  }

  static void renew(Agent.Builder agent) {
    try {
      Mesh.registry().heartbeat(HeartbeatRequest.newBuilder().setInstanceId(agent.getInstanceId()).build());
    } catch (StatusRuntimeException error) {
      if (error.getStatus().getCode() != Status.Code.NOT_FOUND) throw error;
      register(agent); // LEASE_LOST
    }
  }

  static void mayFail(Runnable call) {
    try {
      call.run();
    } catch (StatusRuntimeException error) {
      System.err.println("the registry: " + error.getMessage());
    }
  }

  static void main() throws Exception {
    var server = NettyServerBuilder.forAddress(new InetSocketAddress("127.0.0.1", 0))
        .executor(Executors.newVirtualThreadPerTaskExecutor())
        .maxInboundMessageSize(Mesh.MAX_MESSAGE_BYTES).addService(new Counter()).build().start();
    var skill = Skill.newBuilder().setName("count").setScope(Scope.SCOPE_READ_ONLY)
        .setAllowedCallers(CallerList.newBuilder().addCallers("visitor"));
    var agent = Agent.newBuilder().setAgentId(AGENT_ID).addSkills(skill)
        .setEndpoint("grpc://127.0.0.1:" + server.getPort());
    var lease = register(agent);
    agent.setInstanceId(lease.getInstanceId());

    var stopping = new CountDownLatch(1);
    var stopped = new CompletableFuture<Void>();
    Runtime.getRuntime().addShutdownHook(new Thread(() -> { stopping.countDown(); stopped.join(); }));
    IO.println(AGENT_ID + " is ready");
    while (!stopping.await(lease.getHeartbeatIntervalMs(), TimeUnit.MILLISECONDS)) mayFail(() -> renew(agent));
    mayFail(() -> Mesh.registry().deregister(DeregisterRequest.newBuilder().setInstanceId(lease.getInstanceId()).build()));
    server.shutdown().awaitTermination();
    stopped.complete(null);
  }
}
