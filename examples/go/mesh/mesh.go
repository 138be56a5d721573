// Package mesh connects to the mesh, and tells its calls from anyone else's.
package mesh

import (
	"context"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"log"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	pb "example.com/reach/gen/agentreach/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

const MaxMessageBytes = 48 << 20

type bearer string

func (bearer) RequireTransportSecurity() bool { return false }
func (token bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(token)}, nil
}

// Must ends the program on an error.
func Must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// Dial gives a channel that serves every service. Beyond loopback it uses TLS.
func Dial() *grpc.ClientConn {
	address, token := os.Getenv("REACH_ADDRESS"), os.Getenv("REACH_TOKEN")
	host, _, err := net.SplitHostPort(address)
	if err != nil || token == "" {
		log.Fatal("set REACH_ADDRESS to the registry's HOST:PORT, and REACH_TOKEN")
	}
	transport := credentials.NewTLS(nil)
	if host == "localhost" || net.ParseIP(host).IsLoopback() {
		transport = insecure.NewCredentials()
	}
	return Must(grpc.NewClient(address, grpc.WithTransportCredentials(transport),
		grpc.WithPerRPCCredentials(bearer(token)),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxMessageBytes))))
}

var dispatchKeys sync.Map

// Sent says whether an executor signed the dispatch's token for this agent and task.
func Sent(ctx context.Context, registry pb.RegistryServiceClient, agentID string, d *pb.Dispatch) bool {
	parts := strings.Split(d.GetDispatchToken(), ".")
	if len(parts) != 3 {
		return false
	}
	decode := func(part string) []byte { raw, _ := base64.RawURLEncoding.DecodeString(part); return raw }
	var header struct{ Kid string }
	var claims struct {
		Aud    string
		Exp    int64
		TaskID string `json:"task_id"`
	}
	if json.Unmarshal(decode(parts[0]), &header) != nil || json.Unmarshal(decode(parts[1]), &claims) != nil {
		return false
	}
	if _, known := dispatchKeys.Load(header.Kid); !known { // An executor makes a key at each start.
		found, _ := registry.Discover(ctx, &pb.DiscoverRequest{})
		for _, replica := range found.GetReplicas() {
			if key := replica.DispatchKey; key != nil {
				dispatchKeys.Store(key.KeyId, key.Ed25519)
			}
		}
	}
	key, known := dispatchKeys.Load(header.Kid)
	return known && ed25519.Verify(key.([]byte), []byte(parts[0]+"."+parts[1]), decode(parts[2])) &&
		claims.Aud == agentID && claims.TaskID == d.TaskId && claims.Exp > time.Now().Unix()
}
