import agentreach.v1.*;
import com.google.gson.*;
import io.grpc.*;
import io.grpc.stub.MetadataUtils;
import java.nio.charset.StandardCharsets;
import java.security.*;
import java.security.spec.X509EncodedKeySpec;
import java.util.*;
import java.util.concurrent.*;

/** Connects to the mesh, and tells its calls from anyone else's. */
final class Mesh {
  static final int MAX_MESSAGE_BYTES = 48 << 20;
  private static final Channel CHANNEL = dial();
  private static final Map<String, byte[]> DISPATCH_KEYS = new ConcurrentHashMap<>();
  // What X.509 puts before a raw Ed25519 key.
  private static final String X509_PREFIX = "302a300506032b6570032100";

  static RegistryServiceGrpc.RegistryServiceBlockingStub registry() {
    return RegistryServiceGrpc.newBlockingStub(CHANNEL).withDeadlineAfter(10, TimeUnit.SECONDS);
  }

  static ExecutorServiceGrpc.ExecutorServiceBlockingStub executor() {
    return ExecutorServiceGrpc.newBlockingStub(CHANNEL);
  }

  static DiscoverResponse discover() {
    return registry().discover(DiscoverRequest.getDefaultInstance());
  }

  private static Channel dial() {
    String address = System.getenv("REACH_ADDRESS"), token = System.getenv("REACH_TOKEN");
    if (address == null || token == null) {
      System.err.println("set REACH_ADDRESS to the registry's HOST:PORT, and REACH_TOKEN");
      System.exit(1);
    }
    var bearer = new Metadata();
    bearer.put(Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER), "Bearer " + token);
    boolean onLoopback = address.matches("(localhost|127\\.0\\.0\\.1|\\[::1]):\\d+");
    var transport = onLoopback ? InsecureChannelCredentials.create() : TlsChannelCredentials.create();
    return Grpc.newChannelBuilder(address, transport)
        .maxInboundMessageSize(MAX_MESSAGE_BYTES)
        .intercept(MetadataUtils.newAttachHeadersInterceptor(bearer))
        .build();
  }

  /** Whether an executor signed the dispatch's token for this agent and task. */
  static boolean sent(String agentId, Dispatch dispatch) {
    try {
      String[] parts = dispatch.getDispatchToken().split("\\.");
      String keyId = decode(parts[0]).get("kid").getAsString();
      if (!DISPATCH_KEYS.containsKey(keyId)) { // An executor makes a key at each start.
        for (var replica : discover().getReplicasList()) {
          var key = replica.getDispatchKey();
          DISPATCH_KEYS.put(key.getKeyId(), key.getEd25519().toByteArray());
        }
      }
      var hex = HexFormat.of();
      var key = new X509EncodedKeySpec(hex.parseHex(X509_PREFIX + hex.formatHex(DISPATCH_KEYS.get(keyId))));
      var signature = Signature.getInstance("Ed25519");
      signature.initVerify(KeyFactory.getInstance("Ed25519").generatePublic(key));
      signature.update((parts[0] + "." + parts[1]).getBytes(StandardCharsets.UTF_8));
      var claims = decode(parts[1]);
      return signature.verify(Base64.getUrlDecoder().decode(parts[2]))
          && claims.get("aud").getAsString().equals(agentId)
          && claims.get("task_id").getAsString().equals(dispatch.getTaskId())
          && claims.get("exp").getAsLong() > System.currentTimeMillis() / 1000;
    } catch (GeneralSecurityException | RuntimeException _) {
      return false;
    }
  }

  private static JsonObject decode(String part) {
    var text = new String(Base64.getUrlDecoder().decode(part), StandardCharsets.UTF_8);
    return JsonParser.parseString(text).getAsJsonObject();
  }
}
