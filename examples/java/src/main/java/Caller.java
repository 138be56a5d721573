import agentreach.v1.*;
import com.google.gson.JsonPrimitive;
import io.grpc.StatusRuntimeException;
import java.nio.charset.StandardCharsets;

/** Calls a skill: progress goes to stderr, and the output to stdout. */
public class Caller {
  static void main(String[] arguments) {
    if (arguments.length != 2) fail("usage: Caller SKILL JSON");
    try {
      var request = SubmitRequest.newBuilder().setSkill(arguments[0]).setPayloadJson(arguments[1]);
      var task = Mesh.executor().submit(request.build()).getTask();
      Mesh.executor()
          .watchTask(WatchTaskRequest.newBuilder().setTaskId(task.getTaskId()).build())
          .forEachRemaining(page -> page.getEventsList().forEach(Caller::show));
    } catch (StatusRuntimeException error) {
      fail(error.getMessage());
    }
  }

  static void show(Event event) {
    var state = event.getState();
    if (event.hasAttempt()) {
      System.err.println("attempt " + event.getAttempt().getAttempt() + " on " + event.getAttempt().getAgentId());
    } else if (event.hasProgress()) {
      System.err.println("progress " + new JsonPrimitive(event.getProgress().getMessage()));
    } else if (state.hasError()) {
      fail(state.getError().getReason() + ": " + new JsonPrimitive(state.getError().getMessage()));
    } else if (state.getState() == TaskState.TASK_STATE_SUCCEEDED) {
      System.out.writeBytes((state.getOutputJson() + "\n").getBytes(StandardCharsets.UTF_8));
    }
  }

  static void fail(String message) {
    System.err.println(message);
    System.exit(1);
  }
}
